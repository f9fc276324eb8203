"""What the clients of a stack are, hold and send. `parts.views` documents it."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hpcfl.engine import outer
from hpcfl.engine.exchange.sums import Tally
from hpcfl.engine.feed import step_counts
from hpcfl.engine.named_tensors import flatten, unflatten
from hpcfl.engine.options import nearest
from hpcfl.engine.rounds import Round, Workshop
from hpcfl.errors import HpcflError
from hpcfl.keys import generator, key
from hpcfl.models.seeding import seeded
from hpcfl.parts.checks import expect, shape_of
from hpcfl.parts.vector import Vector, copied
from hpcfl.parts.views import Value


class Own(SimpleNamespace):
    """Keeps a copy of what is assigned, since the engine changes weights in place."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Vector | Tensor):
            value = value.map(copied) if isinstance(value, Vector) else value.detach().clone()
        super().__setattr__(name, value)


class Clients:
    def __init__(
        self,
        shop: Workshop,
        round: Round,
        tally: Tally,
        clients: np.ndarray,
        kept: Mapping[str, Tensor],
    ) -> None:
        """clients: in order of falling size. kept: their states."""
        self._shop, self._round, self._tally, self.clients = shop, round, tally, clients
        self.round, self.shared = round.number, round.shared
        self.lr = shop.client.rate(round.number)
        self.own: SimpleNamespace = Own(**unflatten("own", kept))
        personal = unflatten("personal", kept)
        self.sent_names = [name for name in round.weights if name not in personal]
        self.start, buffers = (
            Vector({k: personal.get(k, t.expand(len(clients), *t.shape[1:])) for k, t in v.items()})
            for v in (round.weights, round.buffers)
        )
        self._personal, self._weights = personal.keys(), Vector({})
        self.buffers = buffers.map(copied)
        self.train_loss = self._put(np.zeros(len(clients)))
        self._update: Vector | None = None
        """What a method has assigned to `update`."""
        self._factored: dict[str, outer.Factored] = {}

    # What the clients are

    @property
    def weights(self) -> Vector:
        if not self._weights:
            self._weights = Vector(
                {
                    k: t if k in self._factored else copied(t).requires_grad_()
                    for k, t in self.start.items()
                }
            )
        return self._weights

    @weights.setter
    def weights(self, weights: Vector) -> None:
        self._weights = weights.map(
            lambda t: copied(t.expand(len(self.clients), *t.shape[1:])).requires_grad_()
        )

    @property
    def update(self) -> Vector:
        if self._update is None:
            return self.weights.only(self.sent_names) - self.start.only(self.sent_names)
        return self._update

    @update.setter
    def update(self, update: Vector) -> None:
        self._update = update

    @functools.cached_property
    def class_counts(self) -> Tensor:
        return self._put(self._shop.feed.class_counts(self.clients, self._shop.network.outputs))

    @property
    def sizes(self) -> Tensor:
        return self._put(self._shop.feed.split.sizes[self.clients])

    @property
    def population_weights(self) -> Tensor:
        return self._put(self._shop.population_weights[self.clients])

    @property
    def effective_steps(self) -> Tensor:
        options = self._shop.client
        steps = step_counts(self._shop.feed.split.sizes[self.clients], options)
        r = options.momentum if options.optimizer == "sgd" else 0.0
        return self._put((steps - r * (1 - r**steps) / (1 - r)) / (1 - r))

    def among(self, share: float) -> Tensor:
        members = _fixed_share(self._shop.seed, len(self._shop.population_weights), share)
        return self._shop.feed.put(members[self.clients])

    def keyed(self, purpose: str) -> Any:
        """A context in which random draws follow from the seed, the round and this stack."""
        draw = key(self._shop.seed, purpose, self.round, int(self.clients[0]))
        return seeded(draw, self._shop.hardware.device)

    def _put(self, array: np.ndarray) -> Tensor:
        return self._shop.feed.put(array).to(self._shop.hardware.dtype)

    # Other views of the same clients

    def draw(self, share: float) -> Self | None:
        cohort = self._round.cohort
        order = generator(self._shop.seed, "draw", self.round).permutation(cohort)
        chosen = np.isin(self.clients, order[: math.ceil(round(share * len(cohort), 9))])
        if not chosen.any():
            return None
        index = self._shop.feed.put(np.flatnonzero(chosen))
        return self._select(self.clients[chosen], index)

    def _first(self, count: int) -> Self:
        """The clients that are still training. They share this stack's memory."""
        if count == len(self.clients):
            return self
        return self._select(self.clients[:count], slice(count))

    def _adopt_own(self, first: Self) -> None:
        """Take over the state that steps have assigned on a view of the first few clients."""
        if first is self:
            return
        state = flatten("own", vars(self.own))
        for name, new in flatten("own", vars(first.own)).items():
            if name not in state:
                state[name] = new  # It is not in client_state, and is refused with that.
            elif new.data_ptr() != state[name].data_ptr():
                state[name] = torch.cat([new.detach(), state[name][len(first.clients) :]])
        self.own = Own(**unflatten("own", state))

    def _select(self, clients: np.ndarray, index: Tensor | slice) -> Self:
        def pick(value: Any) -> Any:
            if isinstance(value, Vector):
                return value.map(pick)
            return value.detach()[index].requires_grad_(value.requires_grad)

        part = copy.copy(self)
        part.clients, part._update = clients, None
        part.own = Own(**{name: pick(v) for name, v in vars(self.own).items()})
        for name in ("start", "_weights", "buffers", "train_loss", "class_counts"):
            if name in vars(self):
                setattr(part, name, pick(vars(self)[name]))
        return part

    # What the clients send

    def mean(self, name: str, value: Value) -> None:
        self.fold(self._sent("mean", name, value), value, wide=not isinstance(value, Vector))

    def total(self, name: str, value: Value) -> None:
        name, ones = self._sent("total", name, value), torch.ones_like(self.train_loss)
        room = len(self.clients) / len(self._round.cohort)
        self._tally.add(name, value, ones, self.clients, room, not isinstance(value, Vector))

    def maximum(self, name: str, value: Value) -> None:
        self._tally.maximum(self._sent("maximum", name, value), value, self.clients)

    def log(self, name: str, value: Tensor) -> None:
        algorithm, meaning = self._shop.parts.algorithm, "one number for each client, a tensor"
        expect(value, (len(self.clients),), algorithm, f"log({name!r})", meaning)
        self._tally.record(name, value, self.clients)

    def fold(self, name: str, value: Value, wide: bool) -> None:
        """Add to the cohort's weighted mean."""
        weights = self._round.weights_of(self.clients)
        on_device = self._shop.feed.put(weights)
        self._tally.add(name, value, on_device, self.clients, float(weights.sum()), wide)

    def _sent(self, how: str, name: str, value: Value) -> str:
        for tensor in value.values() if isinstance(value, Vector) else [value]:
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != self.clients.shape:
                raise HpcflError(
                    f"{type(self._shop.parts.algorithm).__name__}: stack.{how}({name!r}) needs a "
                    f"row for each of {len(self.clients)} clients, but got {shape_of(tensor)}"
                )
            self._tally.count_bytes(tensor.numel() * tensor.element_size())
        return f"sent {name}"


@functools.lru_cache(maxsize=4)
def _fixed_share(seed: int, clients: int, share: float) -> np.ndarray:
    return generator(seed, "among").permutation(clients) < nearest(share * clients)
