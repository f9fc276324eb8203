"""From the cohort's updates to one: as a running sum, or by a rule that needs them all at once."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hpcfl.engine.context import Context
from hpcfl.engine.exchange.allreduce import Received
from hpcfl.engine.exchange.outbox import require_finite
from hpcfl.engine.plan import Plan
from hpcfl.engine.stack import Stack
from hpcfl.keys import key
from hpcfl.models.seeding import seeded
from hpcfl.parts.aggregators import Aggregator
from hpcfl.parts.checks import expect, redefines
from hpcfl.parts.vector import Vector

_BLOCK = 4096
"""A rule always sees the same blocks of coordinates, so the ranks cannot change its low bits."""


class Aggregation(Protocol):
    """Each round has its own."""

    def add(self, stack: Stack, update: Vector) -> None:
        """Take the updates of one of this rank's stacks."""

    def result(self, received: Received) -> Vector:
        """Every rank calls this, and gets the same update."""


def choose_aggregation(context: Context, plan: Plan) -> Aggregation:
    shared = (name for name in plan.start_weights if name not in context.traffic.personal)
    like = plan.start_weights.only(shared)
    if like and redefines(context.parts.aggregator, Aggregator, "combine"):
        return Gathered(context, plan, like)
    return Streamed()


class Streamed:
    """The weighted mean. Its memory does not grow with the cohort."""

    def add(self, stack: Stack, update: Vector) -> None:
        stack.outbox.mean("update", update, stack.clients)

    def result(self, received: Received) -> Vector:
        update: Any = received.values["update"]
        return update


class Gathered:
    """Keeps the updates on the host. A coordinatewise rule's work is split over the ranks."""

    def __init__(self, context: Context, plan: Plan, like: Vector) -> None:
        self._context, self._plan, self._like = context, plan, like
        self._rule, self._example = context.parts.aggregator, next(iter(like.values()))
        self._block = _BLOCK if self._rule.coordinatewise else like.size
        self._updates = [torch.empty(0, like.size, dtype=self._example.dtype)]

    def add(self, stack: Stack, update: Vector) -> None:
        require_finite("update", update, stack.clients)
        self._updates.append(update.flat().cpu())

    def result(self, received: Received) -> Vector:
        world, size = self._context.world, self._like.size
        blocks = -(-size // self._block)
        edges = np.minimum(-(-np.arange(world.size + 1) * blocks // world.size) * self._block, size)
        start, end = edges[world.rank : world.rank + 2]
        result = torch.zeros(size, dtype=torch.float64)
        with self._context.clock.section("communication"):
            self._combine(self._exchange(edges), start, result[start:end])
            world.sum_(result)  # Exact: every other rank has a zero there.
        return self._like.like(result.to(self._example)[None])

    def _exchange(self, edges: np.ndarray) -> list[np.ndarray]:
        """From each rank, its clients' values of this rank's coordinates."""
        own = torch.cat(self._updates).numpy()
        self._updates.clear()
        return self._context.world.exchange(np.split(own, edges[1:-1], axis=1))

    def _combine(self, incoming: list[np.ndarray], start: int, result: Tensor) -> None:
        plan, placement = self._plan, self._plan.placement
        rows = [p.reshape(len(c), len(result)) for p, c in zip(incoming, placement, strict=True)]
        order = np.argsort(np.concatenate(placement))
        weights = torch.from_numpy(plan.client_weights).to(self._example.dtype)
        for first in range(0, len(result), self._block):
            values = np.concatenate([part[:, first : first + self._block] for part in rows])[order]
            width, meaning = values.shape[1], "one value for each coordinate, a tensor"
            with seeded(key(self._context.seed, "aggregator", plan.round, start + first)):
                combined = self._rule.combine(torch.from_numpy(values).clone(), weights.clone())
            result[first:][:width] = expect(combined, (width,), self._rule, "combine", meaning)
