"""The model on a stack, and the one training loop. `parts.views` documents them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcfl.engine import outer
from hpcfl.engine.clients import Clients
from hpcfl.engine.exchange.sums import Tally
from hpcfl.engine.feed import Schedule
from hpcfl.engine.graphs import Replay
from hpcfl.engine.optimizers import Optimizer
from hpcfl.engine.rounds import Round, Workshop
from hpcfl.errors import HpcflError
from hpcfl.parts.algorithm import Algorithm
from hpcfl.parts.checks import expect, overrides, sample_losses, shape_of
from hpcfl.parts.criteria import adjust
from hpcfl.parts.vector import Vector, copied
from hpcfl.parts.views import Batch
from hpcfl.stacking.call import Call
from hpcfl.stacking.kernels.products import affine


class Stack(Clients):
    def __init__(
        self,
        shop: Workshop,
        round: Round,
        tally: Tally,
        clients: np.ndarray,
        kept: Mapping[str, Tensor],
    ) -> None:
        super().__init__(shop, round, tally, clients, kept)
        self._step_losses: list[Tensor] = []
        self._stand_ins: dict[str, outer.InPlace] = {}
        self._training = self._updates_buffers = True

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
        # Where samples cannot affect each other, larger batches give the same sum sooner.
        separate = shop.runner.obstacle is None and not shop.network.batch_norms()
        schedule = shop.feed.measuring(self.clients, shop.client, 32 if separate else 1)
        with torch.enable_grad(), self.keyed("measuring"):
            for batch in shop.feed.batches(schedule):
                active = len(batch.counts)
                probe = probe._first(active)
                loss = probe.criterion(batch) * (batch.counts / sizes[:active])
                gradient = probe.gradient(loss, names)
                for name in total:
                    total[name][:active].add_(gradient[name])
                total = total or gradient.map(copied)
        return total

    def at(self, weights: Vector) -> Stack:
        moved = copy.copy(self)
        clients = len(self.clients)
        moved._weights = weights.map(
            lambda t: t.detach().expand(clients, *t.shape[1:]).requires_grad_()
        )
        moved._updates_buffers, moved._step_losses = False, []
        return moved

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
            weights, gradient = self.weights, algorithm.gradient(self, batch)
            if self.weights is not weights:
                raise HpcflError(
                    f"{type(algorithm).__name__} assigns stack.weights inside a step; use "
                    "stack.at(weights) there, or assign them before or after training"
                )
            expect(gradient, shape_of(weights), algorithm, "gradient", "a Vector like the weights")
            gradient = gradient.map(Tensor.detach)
        if limit := self._shop.client.clip_norm:
            gradient = gradient * (limit / gradient.norm().clamp(min=limit))
        return gradient, (self._step_losses or [torch.zeros_like(batch.counts)])[0]

    def take_update(self) -> Vector:
        """The update to send. Unless a method has assigned one, it takes the weights' memory."""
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
