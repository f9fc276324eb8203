"""Clients that train together, and the one training loop. `algorithms.views` documents them."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcfl.algorithms.base import Algorithm
from hpcfl.algorithms.criteria import adjust
from hpcfl.algorithms.vector import Vector, copied
from hpcfl.algorithms.views import Batch, Value
from hpcfl.engine import outer
from hpcfl.engine.feed import Schedule, step_counts
from hpcfl.engine.graphs import Replay
from hpcfl.engine.nesting import flatten, unflatten
from hpcfl.engine.optimizers import Optimizer
from hpcfl.engine.options import nearest
from hpcfl.engine.parts import expect, overrides, sample_losses, shape_of
from hpcfl.engine.rounds import Round, Workshop
from hpcfl.engine.stacking.call import Call
from hpcfl.engine.stacking.products import affine
from hpcfl.engine.tally import Tally
from hpcfl.errors import HpcflError
from hpcfl.keys import generator, key
from hpcfl.models.seeding import seeded


class Stack:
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
        self.own = SimpleNamespace(**unflatten("own", kept))
        personal = unflatten("personal", kept)
        self.sent_names = [name for name in round.weights if name not in personal]
        self.start, buffers = (
            Vector({k: personal.get(k, t.expand(len(clients), *t.shape[1:])) for k, t in v.items()})
            for v in (round.weights, round.buffers)
        )
        self._personal, self._weights = personal.keys(), Vector({})
        self.buffers = buffers.map(copied)
        self.train_loss = self._put(np.zeros(len(clients)))
        self._training = self._updates_buffers = True
        self._step_losses: list[Tensor] = []
        self._update: Vector | None = None
        self._stand_ins: dict[str, outer.InPlace] = {}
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
            self._update = self.weights.only(self.sent_names) - self.start.only(self.sent_names)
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

    # The model

    def outputs(self, batch: Batch) -> Tensor:
        return self._run(batch, None)

    def features(self, batch: Batch) -> Tensor:
        seen: list[Tensor] = []
        self._run(batch, seen)
        return seen[-1].to(self._shop.hardware.dtype)

    def head(self, features: Tensor) -> Tensor:
        network = self._shop.network
        weight, *bias = (
            self.weights.get(name, own.expand(len(features), *own.shape))
            for own in network.head.parameters()
            for name, tensor in network.tensors().items()
            if tensor is own
        )
        return affine(features, weight, bias[0] if bias else None)

    def criterion(self, batch: Batch, outputs: Tensor | None = None) -> Tensor:
        if outputs is None:
            outputs = self.outputs(batch)
        if self._shop.loss.adjustment != "none":
            outputs = adjust(outputs, self.class_counts, self._shop.loss)
        samples = _Flattened(batch.arrays)
        losses = sample_losses(self._shop.parts.task, outputs.flatten(0, 1), samples)
        loss = batch.mean(losses.view(outputs.shape[:2]))
        self._step_losses.append(loss.detach())
        return loss

    def gradient(
        self, loss: Tensor, names: Iterable[str] | None = None, differentiable: bool = False
    ) -> Vector:
        algorithm = self._shop.parts.algorithm
        expect(loss, (len(self.clients),), algorithm, "loss", "one loss for each client, a tensor")
        self._step_losses.append(loss.detach())
        weights = self.weights if names is None else self.weights.only(names)
        gradients = torch.autograd.grad(
            loss.sum(), list(weights.values()), create_graph=differentiable, materialize_grads=True
        )
        return Vector(dict(zip(weights, gradients, strict=True)))

    def gradient_norm(self, loss: Tensor) -> Tensor:
        return self.gradient(loss, differentiable=True).norm()

    def full_gradient(self, names: Iterable[str] | None = None) -> Vector:
        shop, wanted = self._shop, set(self.start if names is None else names)
        probe = self.at(self._weights or self.start)
        probe._training = False
        for name, tensor in probe.weights.items():
            tensor.requires_grad_(name in wanted)
        names = [name for name in self.start if name in wanted]
        total, sizes = Vector({}), self.sizes
        with torch.enable_grad(), self.keyed("measuring"):
            for batch in shop.feed.batches(shop.feed.measuring(self.clients, shop.client)):
                active = len(batch.counts)
                probe = probe._first(active)
                loss = probe.criterion(batch) * (batch.counts / sizes[:active])
                gradient = probe.gradient(loss, names)
                for name in total:
                    total[name][:active].add_(gradient[name])
                total = total or gradient.map(copied)
        return total

    # Training

    def train(self, algorithm: Algorithm, only_for_mean: bool = False) -> None:
        """`only_for_mean`: nothing but the clients' weighted mean update will be asked for."""
        shop, options = self._shop, self._shop.client
        optimizer = Optimizer(options.optimizer, self.lr, options.momentum, options.weight_decay)
        schedule = shop.feed.training(self.clients, options, shop.seed, self.round)
        self._choose_stand_ins(algorithm, schedule, only_for_mean)
        self._weights = self.weights  # They must exist before views of them are taken.
        losses, active, replay = torch.zeros_like(self.train_loss), self, Replay()
        # A graph repeats kernels, not Python, and only our own methods are known to need none.
        graphs = shop.hardware.graphs and type(algorithm).__module__.startswith("hpcfl.")
        graphs &= shop.runner.obstacle is None
        with self.keyed("steps"):
            for batch in shop.feed.batches(schedule):
                if len(batch.counts) < len(active.clients):
                    self._adopt_own(active)
                    active = self._first(len(batch.counts))
                step = functools.partial(active._differentiate, algorithm)
                gradient, loss = replay(step, batch) if graphs else step(batch)
                outer.step(active.weights, gradient, self._stand_ins, optimizer)
                losses[: len(loss)].addcmul_(loss, batch.counts)
        self._adopt_own(active)
        self.train_loss = losses / self._put(schedule.counts.sum(0))
        self._update, self._stand_ins = None, {}

    def _choose_stand_ins(
        self, algorithm: Algorithm, schedule: Schedule, only_for_mean: bool
    ) -> None:
        options, linear_rows = self._shop.client, self._shop.runner.linear_rows
        plain = options.optimizer == "sgd" and not (options.momentum or options.clip_norm)
        custom = overrides(algorithm, Algorithm, "loss", "gradient")
        if custom or not plain or self._shop.hardware.low_precision or self._shop.hardware.graphs:
            return
        if only_for_mean and len(self.clients) > 1 and not options.weight_decay:
            samples = int(schedule.counts.max(1).sum())
            self._factored = {
                name: outer.Factored(self.start[name][0], len(self.clients), samples * rows)
                for name, rows in linear_rows.items()
                if name not in self._personal
                and outer.Factored.pays(self.start[name].shape[1:], samples * rows)
            }
        self._stand_ins = {
            name: self._factored.get(name) or outer.InPlace(self.weights[name])
            for name in linear_rows
        }

    @torch.enable_grad()
    def _differentiate(self, algorithm: Algorithm, batch: Batch) -> tuple[Vector, Tensor]:
        """A step's gradient, and its criterion before any penalty."""
        self._step_losses = []
        if self._stand_ins:
            gradient = outer.gradient(self.criterion(batch), self.weights, self._stand_ins)
        else:
            gradient, shapes = algorithm.gradient(self, batch), shape_of(self.weights)
            expect(gradient, shapes, algorithm, "gradient", "a Vector like the weights")
            gradient = gradient.map(Tensor.detach)
        if limit := self._shop.client.clip_norm:
            gradient = gradient * (limit / gradient.norm().clamp(min=limit))
        return gradient, (self._step_losses or [torch.zeros_like(batch.counts)])[0]

    def take_update(self) -> Vector:
        """The update to send. Unless a method has asked for it, it takes the weights' memory."""
        if self._update is None and not self._shop.parts.transforms:
            shares = self._put(self._round.weights_of(self.clients))
            return Vector(
                {
                    name: self._factored[name].weighted_update(shares)
                    if name in self._factored
                    else self.weights[name].detach().sub_(self.start[name])
                    for name in self.sent_names
                }
            )
        shapes, meaning = shape_of(self.start.only(self.sent_names)), "a Vector like stack.update"
        update = expect(self.update, shapes, self._shop.parts.algorithm, "after_training", meaning)
        for transform in self._shop.parts.transforms:
            update = expect(transform.apply(update, self), shapes, transform, "apply", meaning)
        return update

    def keyed(self, purpose: str) -> Any:
        """A context in which random draws follow from the seed, the round and this stack."""
        draw = key(self._shop.seed, purpose, self.round, int(self.clients[0]))
        return seeded(draw, self._shop.hardware.device)

    # Other views of the same clients

    def at(self, weights: Vector) -> Stack:
        moved = copy.copy(self)
        clients = len(self.clients)
        moved._weights = weights.map(
            lambda t: t.detach().expand(clients, *t.shape[1:]).requires_grad_()
        )
        moved._updates_buffers, moved._step_losses = False, []
        return moved

    def draw(self, share: float) -> Stack | None:
        cohort = self._round.cohort
        order = generator(self._shop.seed, "draw", self.round).permutation(cohort)
        chosen = np.isin(self.clients, order[: math.ceil(round(share * len(cohort), 9))])
        if not chosen.any():
            return None
        index = self._shop.feed.put(np.flatnonzero(chosen))
        return self._select(self.clients[chosen], index)

    def _first(self, count: int) -> Stack:
        """The clients that are still training. They share this stack's memory."""
        if count == len(self.clients):
            return self
        return self._select(self.clients[:count], slice(count))

    def _adopt_own(self, first: Stack) -> None:
        """Take over the state that steps have assigned on a view of the first few clients."""
        if first is self:
            return
        state = flatten("own", vars(self.own))
        for name, new in flatten("own", vars(first.own)).items():
            if name not in state:
                state[name] = new  # It is not in client_state, and is refused with that.
            elif new.data_ptr() != state[name].data_ptr():
                state[name] = torch.cat([new.detach(), state[name][len(first.clients) :]])
        self.own = SimpleNamespace(**unflatten("own", state))

    def _select(self, clients: np.ndarray, index: Tensor | slice) -> Stack:
        def pick(value: Any) -> Any:
            if isinstance(value, Vector):
                return value.map(pick)
            return value.detach()[index].requires_grad_(value.requires_grad)

        part = copy.copy(self)
        part.clients, part._update = clients, None
        part.own = SimpleNamespace(**{name: pick(v) for name, v in vars(self.own).items()})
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

    def _run(self, batch: Batch, features: list[Tensor] | None) -> Tensor:
        hardware = self._shop.hardware
        call = Call(
            {**self.weights, **self.buffers},
            batch.mask,
            self._training,
            self._updates_buffers,
            hardware.low_precision,
            self._stand_ins,
            features,
        )
        return self._shop.runner(batch.x, call).to(hardware.dtype)

    def _put(self, array: np.ndarray) -> Tensor:
        return self._shop.feed.put(array).to(self._shop.hardware.dtype)


class _Flattened(Mapping[str, Tensor]):
    """A batch's arrays as [clients * samples, ...]. Lazy, since flattening `x` may copy it."""

    def __init__(self, arrays: Mapping[str, Tensor]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Tensor:
        return self._arrays[name].flatten(0, 1)

    def __iter__(self) -> Any:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


@functools.lru_cache(maxsize=4)
def _fixed_share(seed: int, clients: int, share: float) -> np.ndarray:
    return generator(seed, "among").permutation(clients) < nearest(share * clients)
