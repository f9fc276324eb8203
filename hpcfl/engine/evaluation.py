"""Score a model. Fixed chunks are dealt to the ranks and summed in chunk order."""

import contextlib
import io
import math
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from hpcfl.engine import pooled
from hpcfl.engine.feed import Feed
from hpcfl.engine.tally import Tally
from hpcfl.errors import HpcflError, InputError
from hpcfl.heartbeat import beat
from hpcfl.models.network import Network, row_major
from hpcfl.models.seeding import seeded
from hpcfl.mpi.world import World
from hpcfl.parts.checks import prediction_counts, sample_losses, shape_of
from hpcfl.parts.class_weights import unweighted
from hpcfl.parts.tasks import Samples, Task
from hpcfl.stacking.kernels.inference import NativeInference

T = TypeVar("T")
Chunks = list[tuple[int, np.ndarray]]
"""The number and the rows of each."""
Forward = Callable[[Samples], Tensor]
"""The network, or a function of it."""

_OUTPUTS = 1 << 22
"""The most output values that are scored at once. Metrics take several times as much again."""
_CHUNKS_A_TURN = 64
"""For each rank, between two gatherings of their sums."""
PREDICTIONS = "number of predictions"
"""Among the sums, if the task counts them."""


class Sums(NamedTuple):
    """What is left of some samples once they are scored."""

    totals: dict[str, np.ndarray]
    kept: dict[pooled.Key, np.ndarray]
    """[samples, ...], for the metrics that no sum gives."""
    outcomes: np.ndarray | None = None
    """For a `Tally`."""


def chunk_size(network: Network) -> int:
    # A model makes hundreds of values of a token, and a dense one tens of them of a pixel.
    inputs = network.inputs
    values = 1 << (14 if inputs.ragged else 18 if inputs.dense else 21)
    return max(1, min(256, values // math.prod(inputs.shape)))


def outputs_of_a_sample(network: Network) -> int:
    """The most. The network's `output_shape` may be that of a short text."""
    inputs, shape = network.inputs, network.output_shape
    return math.prod((*inputs.shape, *shape[1:]) if inputs.ragged and inputs.dense else shape)


def rows_for(outputs: int) -> int:
    """How many samples may be scored at once, if each has so many outputs."""
    return max(1, _OUTPUTS // max(1, outputs))


def scored_at_once(network: Network) -> int:
    return min(chunk_size(network), rows_for(outputs_of_a_sample(network)))


def chunks(rows: np.ndarray, size: int) -> Chunks:
    return list(enumerate(rows[start : start + size] for start in range(0, len(rows), size)))


@torch.no_grad()
def each_chunk(
    feed: Feed, numbered: Chunks, network: Network, work: Callable[[Samples], T]
) -> list[tuple[int, T]]:
    network.module.eval()
    native = feed.hardware.native and NativeInference.suits(network.module)
    # Results wait in one buffer. Left where they are made, among a chunk's large temporaries,
    # each would keep the allocator from using the memory of those again.
    results = io.BytesIO()
    for number, rows in numbered:
        samples = feed.samples(rows)
        samples["x"] = row_major(samples["x"])
        kernels = NativeInference() if native else contextlib.nullcontext()
        with seeded(number, samples["x"].device), kernels:  # Some modules draw in eval mode too.
            pickle.dump(work(samples), results, pickle.HIGHEST_PROTOCOL)
        beat()
    results.seek(0)
    return [(number, pickle.load(results)) for number, _ in numbered]


def in_order(shares: list[list[tuple[int, T]]]) -> list[T]:
    """The ranks' results by chunk number."""
    return [result for _, result in sorted((p for s in shares for p in s), key=lambda p: p[0])]


def sample_values(task: Task, output: Tensor, samples: Samples) -> dict[str, Tensor]:
    """The loss and the metrics, each [samples, ...], as sums over its predictions."""
    beat()
    task = unweighted(task)
    values = {"loss": sample_losses(task, output, samples), **task.metrics(output, samples)}
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.shape[:1] != output.shape[:1]:
            raise HpcflError(
                f"{type(task).__name__}.metrics must give a row for each of {len(output)} samples, "
                f"but {name!r} is {shape_of(value)}"
            )
    if (counts := prediction_counts(task, samples)) is None:
        return values
    for name, value in values.items():
        each = counts.view(-1, *[1] * (value.ndim - 1))
        values[name] = value.double().where(each > 0, 0) * each
    return values | {PREDICTIONS: counts}


def sums(
    task: Task,
    output: Tensor,
    samples: Samples,
    added: Sequence[str] = (),
    tally: Tally | None = None,
) -> Sums:
    outcomes = tally.outcomes(task, output, samples) if tally else None
    kept = pooled.added_values(added, output, samples)
    if pooled.has_own(task):
        kept |= pooled.own_values(task, output, samples)
    values = sample_values(task, output, samples)
    return Sums(
        {name: value.double().sum(0).cpu().numpy() for name, value in values.items()},
        {key: value.cpu().numpy() for key, value in kept.items()},
        outcomes,
    )


def summary(
    task: Task, means: Mapping[str, Tensor], others: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A single number for each metric. `others` are the pooled ones."""
    scores = {"loss": means["loss"], **task.summarise(means)}
    scores |= {name: value for name, value in others.items() if name not in scores}
    for name in (*task.better, *scores):
        if name not in scores or torch.as_tensor(scores[name]).numel() != 1:
            raise HpcflError(
                f"{type(task).__name__}: the metric {name!r} must come out of metrics or "
                "summarise as a single number, or out of pooled_metrics(values) beside "
                "pooled_values(output, samples)"
            )
    return {name: torch.as_tensor(value, dtype=torch.float64) for name, value in scores.items()}


def summarise(
    task: Task,
    parts: Iterable[Sums],
    samples: int,
    added: Sequence[str] = (),
    tally: Tally | None = None,
) -> dict[str, float]:
    """The parts are added as they come."""
    totals, pieces = dict[str, np.ndarray](), dict[pooled.Key, list[np.ndarray]]()
    for part, kept, outcomes in parts:
        if tally and outcomes is not None:
            tally.add(outcomes)
        totals = {name: totals.get(name, 0) + part[name] for name in totals or part}
        for key, values in kept.items():
            pieces.setdefault(key, []).append(values[None])
    count = totals.pop(PREDICTIONS, samples)
    if not count:
        raise nothing_to_score(task, samples)
    means = {name: torch.as_tensor(total / count) for name, total in totals.items()}
    others = {name: value[0] for name, value in pooled.scores(task, added, pieces).items()}
    return {name: float(value) for name, value in summary(task, means, others).items()}


def nothing_to_score(task: Task, samples: int) -> InputError:
    return InputError(
        f"{type(task).__name__} has nothing to predict in the {samples} held-out samples, so they "
        "give no score; hold out more, or others"
    )


def evaluate(
    network: Network,
    task: Task,
    feed: Feed,
    world: World,
    added: Sequence[str] = (),
    forward: Forward | None = None,
    tally: Tally | None = None,
) -> dict[str, float]:
    """The task's metrics and the added ones, for the weights that are in the module."""
    numbered = chunks(np.arange(len(feed.split)), scored_at_once(network))
    outputs = forward or network

    def parts() -> Iterable[Sums]:
        for first in range(0, len(numbered), step := _CHUNKS_A_TURN * world.size):
            own = numbered[first + world.rank : first + step : world.size]
            found = each_chunk(
                feed, own, network, lambda s: sums(task, outputs(s), s, added, tally)
            )
            yield from in_order(world.gather(found))

    return summarise(task, parts(), len(feed.split), added, tally)
