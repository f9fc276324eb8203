"""A run's model, from the config and from what is known of the source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpcfl.config.assembly import Assembly
from hpcfl.data.inputs import Inputs
from hpcfl.engine.hardware import Hardware
from hpcfl.errors import InputError
from hpcfl.experiment.progress import Display
from hpcfl.models import lora
from hpcfl.models.builder import Builder
from hpcfl.models.network import Network
from hpcfl.runs.model import keeps_hub_base, start_network
from hpcfl.runs.weights import hash_of


def build_network(
    assembly: Assembly,
    facts: Mapping[str, Any],
    init: Path | None,
    hardware: Hardware,
    display: Display,
    classes: Sequence[Any] | None = None,
) -> Network:
    """On the host, with its initial weights. `classes` are the source's labels."""
    config, builder = assembly.config, assembly.parts.model
    inputs = Inputs.from_facts(config.input, facts)
    network, notes = start_network(
        builder, inputs, facts["outputs"], config.model.head, config.seed, hardware.dtype, init
    )
    network.suit(assembly.parts.task)
    network.inputs = network.inputs.for_output(network.output_shape)
    for note in (*network.notes, *notes):
        display.say(note)
    if builder.hub:
        network.warnings.extend(builder.hub.doubts(inputs))
        if classes and not init:
            network.warnings.extend(builder.hub.doubts_about_classes(network.module, classes))
    if builder.lora:
        display.say(lora.describe(network.module))
        lora.share_constant_buffers(network, builder.hub is not None)
        if not any(p.requires_grad for p in network.module.parameters()):
            raise InputError(
                "model.lora.frozen: this model's head is part of its base, so nothing would "
                "train; remove it, and set rounds = 0 to score the base"
            )
    return network


@dataclass(frozen=True)
class Base:
    """The frozen part of a model, in a run that does not save it."""

    names: frozenset[str]
    origin: Mapping[str, Any]
    """What the run records in its place."""
    adapter_config: Mapping[str, Any] | None

    def left_out_of(self, state: Mapping[str, Tensor], network: Network) -> dict[str, Tensor]:
        """The rest of a state. Fine-tuning may have put a new head in place of a frozen one."""
        own = network.module.state_dict()

        def is_new(name: str) -> bool:
            in_head = name.startswith(f"{network.head_name}.")
            return in_head and not torch.equal(state[name].cpu(), own[name].cpu())

        return {k: v for k, v in state.items() if k not in self.names or is_new(k)}


def base_of(network: Network, builder: Builder, init: Path | None) -> Base | None:
    """Ask before an algorithm freezes anything."""
    if builder.saves_frozen:
        return None
    frozen = {
        name: parameter.detach()
        for name, parameter in network.module.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad and not (builder.lora and lora.is_adapter(name))
    }
    if not builder.hub:
        state = network.module.state_dict()
        origin = {"hash": hash_of({name: state[name] for name in frozen if name in state})}
    else:
        origin = builder.hub.origin()
    config = None
    if builder.lora:
        # Given a name, peft would load that base, although model.init has changed it.
        named = origin if keeps_hub_base(init) else {}
        place = {"base_model_name_or_path": named.get("name"), "revision": named.get("revision")}
        config = lora.adapter_config(network.module) | place
    return Base(frozenset(frozen), origin, config)
