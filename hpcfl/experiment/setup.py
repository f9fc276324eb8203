"""From a config and its source to a network and a federation that are ready to train."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpcfl.clock import Clock
from hpcfl.config.assembly import Assembly
from hpcfl.data.inputs import Inputs
from hpcfl.data.store import Store
from hpcfl.engine.federation import Federation
from hpcfl.engine.feed import Feed, batch_sizes
from hpcfl.engine.hardware import Hardware, choose_stack_size
from hpcfl.engine.rounds import Workshop
from hpcfl.errors import InputError
from hpcfl.experiment.progress import Display
from hpcfl.models.network import Network
from hpcfl.models.pretrained import initialise
from hpcfl.mpi.world import World
from hpcfl.parts.algorithm import Algorithm
from hpcfl.parts.checks import overrides
from hpcfl.stacking.runner import StackedRunner, make_runner

_CLIENTS_DESCRIBED = 100


def describe_source(assembly: Assembly, source: Store) -> dict[str, Any]:
    """What a run keeps of its source, so that fine-tuning and reports can do without the store."""
    inputs, train = Inputs.for_source(assembly.config.input, source), source.splits["train"]
    classes = len(source.classes or ())
    outputs = assembly.parts.task.outputs(source.shapes, classes)
    facts = {
        "model": {"input_shape": inputs.shape, "images": inputs.images, "outputs": outputs},
        "classes": source.classes,
        "clients": len(train.sizes),
    }
    if classes:
        facts["class_counts"] = [
            np.bincount(
                train.take("y", np.arange(*train.offsets[k : k + 2])), None, classes
            ).tolist()
            for k in range(min(len(train.sizes), _CLIENTS_DESCRIBED))
        ]
    return facts


def build_network(
    assembly: Assembly,
    facts: Mapping[str, Any],
    init: Path | None,
    hardware: Hardware,
    display: Display,
) -> Network:
    """On the host, with its initial weights."""
    config, outputs = assembly.config, facts["outputs"]
    inputs = Inputs(config.input, tuple(facts["input_shape"]), facts["images"])
    network = Network(
        assembly.build_model, inputs, outputs, config.model.head, config.seed, hardware.dtype
    )
    if assembly.parts.task.categorical and network.output_shape != (outputs,):
        raise InputError(
            f"model.name: the model gives outputs of shape {network.output_shape} for a sample, "
            f"and the data has {outputs} classes; size its last layer by the `classes` argument"
        )
    if init and (note := initialise(network, init)):
        display.say(note)
    return network


def federate(
    assembly: Assembly,
    network: Network,
    source: Store,
    hardware: Hardware,
    world: World,
    clock: Clock,
    display: Display,
) -> tuple[Assembly, Federation]:
    """Moves the network to its device. Returns the assembly with its stack size settled."""
    config, train = assembly.config, source.splits["train"]
    parameters = sum(p.numel() for p in network.module.parameters() if p.requires_grad)
    if not parameters:
        raise InputError("model.name: the model has no parameter that trains; unfreeze some")
    runner = make_runner(network)
    network.module.to(hardware.device)
    feed = Feed(train, network.inputs, hardware, clock)
    cohort = config.server.cohort_size(len(train.sizes))

    stack_size = config.engine.stack_size
    if not isinstance(runner, StackedRunner):
        display.say(f"clients train one at a time, because {runner.obstacle}")
        stack_size = 1
    elif stack_size == "auto":
        samples = int(batch_sizes(train.sizes, config.client).max())
        values = parameters + samples * (math.prod(network.inputs.shape) + runner.activations)
        if overrides(assembly.parts.algorithm, Algorithm, "loss"):
            values *= 3  # A penalty on the gradient keeps the backward pass in memory too.
        equal = bool(config.client.steps) or train.sizes.max() <= 1.25 * train.sizes.mean()
        stack_size = world.first(
            lambda: choose_stack_size(values, cohort, world.size, equal, hardware)
        )
    if config.engine.stack_size == "auto":
        assembly = assembly.with_engine(config.engine.model_copy(update={"stack_size": stack_size}))

    stacks = math.ceil(cohort / stack_size)
    display.say(
        f"{config.algorithm.name} on {config.model.name}: {len(train.sizes)} clients, {cohort} a "
        f"round, in stacks of up to {stack_size}; {world.size} rank(s) on {hardware.device.type}"
    )
    if world.size > stacks:
        display.say(f"the {world.size} ranks outnumber the {stacks} stack(s), so some stay idle")
    if hardware.device.type == "cuda" and world.local_size > torch.cuda.device_count() > 0:
        display.say(f"{world.local_size} ranks of a node share {torch.cuda.device_count()} GPU(s)")

    shares = train.sizes if config.server.weighting == "samples" else np.ones(len(train.sizes))
    shop = Workshop(
        config.seed,
        config.client,
        config.loss,
        assembly.parts,
        network,
        runner,
        feed,
        hardware,
        shares / shares.sum(),
    )
    federation = Federation(shop, config.server, stack_size, world, clock)
    if federation.start.model_is_personal:
        remedy = "" if "client_test" in source.splits else ", for which set partition.test_share"
        federation.warnings.append(
            "part of the model stays with each client, so the global model, its test figures and "
            f"model.safetensors have that part untrained; judge by the clients' own tests{remedy}"
        )
        display.say(f"warning: {federation.warnings[-1]}")
    return assembly, federation
