"""Replay a step's forward and backward pass as one CUDA graph, while its shapes stay the same."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from hpcfl.engine.batch_order import BatchOrder
from hpcfl.engine.steps.general import GeneralStep
from hpcfl.parts.algorithm import Algorithm
from hpcfl.parts.vector import Vector
from hpcfl.parts.views import Batch

if TYPE_CHECKING:
    from hpcfl.engine.stack import Stack

T = TypeVar("T")

_WARM_UP = 3
"""Steps of one shape that run as usual first. Libraries set themselves up in them."""


class GraphedStep(GeneralStep):
    name = "CUDA graphs"

    def __init__(self, stack: Stack, algorithm: Algorithm, order: BatchOrder) -> None:
        super().__init__(stack, algorithm, order)
        self._replay = Replay()

    def _differentiate(self, stack: Stack, batch: Batch) -> tuple[Vector, Tensor]:
        return self._replay(functools.partial(super()._differentiate, stack), batch)


class Replay:
    """For one stack's steps. A replay writes its results where the last one did."""

    def __init__(self) -> None:
        self._form: Any = None
        self._seen = 0
        self._captured: tuple[Batch, Callable[[], Any]] | None = None

    def __call__(self, step: Callable[[Batch], T], batch: Batch) -> T:
        form = batch.x.shape, batch.mask is None
        if form != self._form:
            self._form, self._seen, self._captured = form, 0, None
        self._seen += 1
        if self._seen <= _WARM_UP:
            return step(batch)
        if self._captured is None:
            mask = None if batch.mask is None else batch.mask.clone()
            fixed = Batch(
                {k: v.clone() for k, v in batch.arrays.items()}, batch.counts.clone(), mask
            )
            self._captured = fixed, capture(lambda: step(fixed))
        fixed, replay = self._captured
        for name, array in batch.arrays.items():
            fixed.arrays[name].copy_(array)
        fixed.counts.copy_(batch.counts)
        if fixed.mask is not None and batch.mask is not None:
            fixed.mask.copy_(batch.mask)
        return replay()


def capture(work: Callable[[], T]) -> Callable[[], T]:
    """Capturing records the kernels without running them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> T:
        graph.replay()
        return result

    return replay
