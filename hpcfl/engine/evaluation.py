"""Score a model. Fixed chunks are dealt to the ranks and summed in chunk order."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from hpcfl.engine.feed import Feed
from hpcfl.errors import HpcflError
from hpcfl.models.network import Network, row_major
from hpcfl.models.seeding import seeded
from hpcfl.mpi.world import World
from hpcfl.parts.checks import sample_losses, shape_of
from hpcfl.parts.tasks import Samples, Task

T = TypeVar("T")
Sums = dict[str, np.ndarray]


def chunks(rows: np.ndarray, network: Network) -> list[np.ndarray]:
    size = max(1, min(256, (1 << 21) // math.prod(network.inputs.shape)))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@torch.no_grad()
def each_chunk(
    feed: Feed,
    numbered: Iterable[tuple[int, np.ndarray]],
    network: Network,
    work: Callable[[Samples], T],
) -> list[tuple[int, T]]:
    network.module.eval()
    results = []
    for number, rows in numbered:
        samples = feed.samples(rows)
        samples["x"] = row_major(samples["x"])
        with seeded(number, samples["x"].device):  # Some modules draw in eval mode too.
            results.append((number, work(samples)))
    return results


def own_chunks(rows: np.ndarray, network: Network, world: World) -> list[tuple[int, np.ndarray]]:
    return list(enumerate(chunks(rows, network)))[world.rank :: world.size]


def in_order(shares: list[list[tuple[int, T]]]) -> list[T]:
    """The ranks' results by chunk number."""
    return [result for _, result in sorted((p for s in shares for p in s), key=lambda p: p[0])]


def sums(task: Task, output: Tensor, samples: Samples) -> Sums:
    values = {"loss": sample_losses(task, output, samples), **task.metrics(output, samples)}
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.shape[:1] != output.shape[:1]:
            raise HpcflError(
                f"{type(task).__name__}.metrics must give a row for each of {len(output)} samples, "
                f"but {name!r} is {shape_of(value)}"
            )
    return {name: value.double().sum(0).cpu().numpy() for name, value in values.items()}


def summarise(task: Task, parts: list[Sums], samples: int) -> dict[str, float]:
    means = {k: torch.as_tensor(sum(part[k] for part in parts) / samples) for k in parts[0]}
    scores = {"loss": means["loss"], **task.summarise(means)}
    for name in (*task.better, *scores):
        if name not in scores or torch.as_tensor(scores[name]).numel() != 1:
            raise HpcflError(
                f"{type(task).__name__}: the metric {name!r} must come out of metrics or "
                "summarise as a single number"
            )
    return {name: float(value) for name, value in scores.items()}


def evaluate(
    network: Network, task: Task, feed: Feed, world: World, rows: np.ndarray | None = None
) -> dict[str, float]:
    """The task's metrics for the weights that are in the module."""
    rows = np.arange(len(feed.split)) if rows is None else rows
    numbered = own_chunks(rows, network, world)
    own = each_chunk(feed, numbered, network, lambda s: sums(task, network.module(s["x"]), s))
    return summarise(task, in_order(world.gather(own)), len(rows))


def evaluate_clients(
    network: Network,
    task: Task,
    feed: Feed,
    world: World,
    clients: np.ndarray,
    personal: Callable[[int], Mapping[str, Tensor]],
) -> tuple[np.ndarray, np.ndarray]:
    """The main metric and the loss of every client that has test data of its own.

    This rank scores `clients`, each with its `personal` tensors loaded into the module.
    """
    split, metric, own = feed.split, next(iter(task.better)), []
    for client in clients[split.sizes[clients] > 0].tolist():
        network.load(personal(client))
        rows = np.arange(*split.offsets[client : client + 2])
        scores = evaluate(network, task, feed, World(), rows)
        own.append((client, (scores[metric], scores["loss"])))
    main, losses = np.array(in_order(world.gather(own))).T
    return main, losses
