"""Checks on what a part defines and on what it returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hpcfl.errors import HpcflError
from hpcfl.newer import member
from hpcfl.parts.tasks import Samples, Task
from hpcfl.parts.vector import Vector


def redefines(part: object, base: type, *methods: str) -> bool:
    return any(getattr(type(part), name) is not getattr(base, name) for name in methods)


def shape_of(value: Any) -> Any:
    if isinstance(value, Vector):
        return {name: tuple(tensor.shape) for name, tensor in value.items()}
    return tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__


def expect(value: Any, shape: Any, part: object, method: str, meaning: str) -> Any:
    """Pass on what a part returned, if it has the shape of a tensor or the shapes of a vector."""
    got = shape_of(value)
    if got != shape:
        if isinstance(got, Mapping) and isinstance(shape, Mapping):
            name = next(n for n in (*shape, *got) if got.get(n) != shape.get(n))
            got, shape = f"{got.get(name)} for {name}", shape.get(name)
        expected = "" if isinstance(shape, Mapping) else f" of shape {shape}"
        raise HpcflError(
            f"{type(part).__name__}.{method} must give {meaning}{expected}, but gave {got}"
        )
    return value


def sample_losses(task: Task, output: Tensor, samples: Samples) -> Tensor:
    losses = task.loss(output, samples)
    return expect(losses, (len(output),), task, "loss", "one loss for each sample, a tensor")


def prediction_counts(task: Task, samples: Samples) -> Tensor | None:
    if (counts := member(task, "prediction_counts")(samples)) is None:
        return None
    meaning = "one number for each sample, a tensor"
    return expect(counts, (len(samples["x"]),), task, "prediction_counts", meaning)


def mean_loss(task: Task, output: Tensor, samples: Samples) -> Tensor:
    """Over all the predictions of one batch."""
    losses, counts = sample_losses(task, output, samples), prediction_counts(task, samples)
    return losses.mean() if counts is None else weighted_mean(losses, counts)


def weighted_mean(values: Tensor, counts: Tensor) -> Tensor:
    """Along the last axis. It is 0 where nothing counts."""
    total = counts.sum(-1)
    return (values.where(counts > 0, 0) * counts).sum(-1) / total.where(total > 0, 1)
