"""The round. Every rank holds the global model and takes the same server step."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcfl.clock import Clock
from hpcfl.engine.aggregation import aggregate
from hpcfl.engine.cohorts import Cohorts, place
from hpcfl.engine.exchange.allreduce import Combined, Combiner
from hpcfl.engine.exchange.client_states import ClientStates
from hpcfl.engine.exchange.sums import NotRepresentable, Tally, require_finite
from hpcfl.engine.named_tensors import flatten, settle, unflatten
from hpcfl.engine.options import ServerOptions
from hpcfl.engine.rounds import Round, Workshop
from hpcfl.engine.server import Server
from hpcfl.engine.server_optimizer import server_step
from hpcfl.engine.stack import Stack
from hpcfl.engine.start import start
from hpcfl.errors import DivergedError, HpcflError
from hpcfl.keys import key
from hpcfl.models.seeding import seeded
from hpcfl.mpi.world import World
from hpcfl.parts.aggregators import Aggregator
from hpcfl.parts.algorithm import Algorithm
from hpcfl.parts.checks import expect, overrides, shape_of
from hpcfl.parts.vector import Vector, copied


class Federation:
    def __init__(
        self, shop: Workshop, options: ServerOptions, stack_size: int, world: World, clock: Clock
    ) -> None:
        self.shop, self.start = shop, start(shop)
        self._options, self._stack_size = options, stack_size
        self._world, self._clock = world, clock
        self.weights, self.buffers = self.start.weights, self.start.buffers
        self.shared = SimpleNamespace(**self.start.shared)
        self.states = ClientStates(self.start.kept, world)
        self.cohorts = Cohorts(shop.parts.sampler, shop.feed.split.sizes, options, shop.seed)
        self.warnings: list[str] = []
        self.wants_to_stop: Callable[[], bool] = lambda: False
        self.wants_to_save: Callable[[], bool] = lambda: False
        """Both are asked on each rank in every round."""
        self.stopping = self.saving = False
        """Whether any rank wanted to in the last round. They are the same on all."""
        self._moments: dict[str, Vector] = {}
        self._combiner = Combiner(world, shop.hardware, clock)
        self._streams = not overrides(shop.parts.aggregator, Aggregator, "combine")
        hooked = overrides(shop.parts.algorithm, Algorithm, "before_training", "after_training")
        self._only_mean = self._streams and not (hooked or shop.parts.transforms)
        self._updates: list[Tensor] = []

    @torch.no_grad()
    def run_round(self, number: int, gradient_statistics: bool = False) -> dict[str, float]:
        """One round. Returns its metrics."""
        algorithm, hardware = self.shop.parts.algorithm, self.shop.hardware
        server = Server(number, self.shared, self.warnings)
        with seeded(key(self.shop.seed, "server", number), hardware.device):
            cohort = self.cohorts.draw(number)
            if not len(cohort):
                server.warn("in some rounds no client took part, and the model stayed as it was")
                self._combine(Tally(hardware.device), number, cohort)
                return {"clients": 0, "bytes_up": 0, "bytes_down": 0}
            round, stacks, placement = self._plan(number, cohort)
            self._move_states(self.states.fetch, placement)
            sent_bytes = len(cohort) * self.start.upload_bytes

            if gradient_statistics:
                self._measure_gradients(round, stacks, server)
            if overrides(algorithm, Algorithm, "survey"):
                survey = self._visit(round, stacks, self._survey, server)
                algorithm.after_survey(server)
                self._settle_shared()
                sent_bytes += survey.sent_bytes
            combined = self._visit(round, stacks, self._train, server)

            self._move_states(self.states.send_home, placement)
            server.update = self._aggregate(combined, round, placement)
            self._step(server, combined)
            for name in self.cohorts.never_logged():
                server.warn(
                    f"the sampler remembers {name!r}, which no client has logged, so it sees only "
                    "NaN; name train_loss, or what the algorithm passes to stack.log"
                )
        return {
            "clients": len(cohort),
            **server.metrics,
            "bytes_up": sent_bytes + combined.sent_bytes,
            "bytes_down": len(cohort) * self.start.download_bytes,
        }

    def model(self) -> dict[str, Tensor]:
        """The global parameters and buffers, without the client axis."""
        return {name: tensor[0] for name, tensor in (*self.weights.items(), *self.buffers.items())}

    def state(self) -> dict[str, Tensor]:
        """All that later rounds depend on, but for the clients' states. The same on every rank."""
        arrays = {"last": self.cohorts.last, "sampler": self.cohorts.state}
        state = flatten("model", {"weights": self.weights, "buffers": self.buffers})
        state |= flatten("shared", vars(self.shared)) | flatten("moments", self._moments)
        for group, values in arrays.items():
            state |= flatten(group, {k: torch.as_tensor(np.array(v)) for k, v in values.items()})
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """The inverse of `state`, given the tensors in the same order."""
        for group, values in (("last", self.cohorts.last), ("sampler", self.cohorts.state)):
            values.update({name: t.numpy() for name, t in unflatten(group, state).items()})
        state = {name: tensor.to(self.shop.hardware.device) for name, tensor in state.items()}
        model = unflatten("model", state)
        self.weights = model["weights"].map(copied)
        self.buffers = model.get("buffers", Vector({})).map(copied)
        self.shared = SimpleNamespace(**settle(unflatten("shared", state), self.shop.hardware))
        self._moments = settle(unflatten("moments", state), self.shop.hardware)

    def _plan(
        self, number: int, cohort: np.ndarray
    ) -> tuple[Round, list[np.ndarray], list[np.ndarray]]:
        """The round, this rank's stacks, and each rank's clients."""
        shop, shares = self.shop, self.shop.population_weights[cohort]
        round = Round(
            number, cohort, shares / shares.sum(), self.weights, self.buffers, self.shared
        )
        placed = place(
            cohort, shop.feed.split.sizes, shop.client, self._stack_size, self._world.size
        )
        placement = [np.concatenate([cohort[:0], *stacks]) for stacks in placed]
        return round, placed[self._world.rank], placement

    def _visit(
        self,
        round: Round,
        stacks: list[np.ndarray],
        work: Callable[[Stack, Tally], None],
        server: Server | None = None,
    ) -> Combined:
        """Work on this rank's stacks, one after another, and combine what all clients sent."""
        hardware = self.shop.hardware
        tally, before = Tally(hardware.device), self._marks()
        try:
            for clients in stacks:
                kept = self.states.read(clients, hardware.device)
                work(Stack(self.shop, round, tally, clients, kept), tally)
                self.shop.feed.split.release()
        except NotRepresentable as fault:
            tally.fault = fault.args
        if self._marks() != before:
            raise HpcflError(
                f"{type(self.shop.parts.algorithm).__name__} changed stack.shared or stack.start "
                "in a client's hook, which other ranks would not see; send it with stack.mean, "
                "total or maximum, and change server.shared in after_round"
            )
        combined = self._combine(tally, round.number, round.cohort)
        if server is not None:
            server.receive(combined.values, hardware)
            self.cohorts.remember(combined.scalars)
            for name, (clients, values) in combined.scalars.items():
                server.log(name, float(np.average(values, weights=round.weights_of(clients))))
        return combined

    def _marks(self) -> list[tuple[int, int]]:
        """Changes whenever a global tensor is replaced or written to."""
        tensors = (*self.weights.values(), *flatten("", vars(self.shared)).values())
        return [(id(tensor), getattr(tensor, "_version", 0)) for tensor in tensors]

    def _combine(self, tally: Tally, number: int, cohort: np.ndarray) -> Combined:
        flags = [self.wants_to_stop(), self.wants_to_save()]
        combined = self._combiner.combine(tally, number, cohort, flags)
        self.stopping, self.saving = combined.flags
        return combined

    def _survey(self, stack: Stack, tally: Tally) -> None:
        with stack.keyed("survey"):
            self.shop.parts.algorithm.survey(stack)
        self._keep(stack)

    def _train(self, stack: Stack, tally: Tally) -> None:
        algorithm = self.shop.parts.algorithm
        with stack.keyed("hooks"):
            algorithm.before_training(stack)
            stack.train(algorithm, self._only_mean)
            require_finite("loss", stack.train_loss, stack.clients)
            stack.log("train_loss", stack.train_loss)
            algorithm.after_training(stack)
            update = stack.take_update()
        self._keep(stack)
        if self._streams:
            stack.fold("update", update, wide=False)
        elif update:
            require_finite("update", update, stack.clients)
            self._updates.append(update.flat().cpu())
        sent = [name for name in self.buffers if name not in self.start.personal]
        floats = self.buffers.only(name for name in sent if self.buffers[name].is_floating_point())
        if floats:
            # Not a plain difference: a constant mask may hold infinities.
            ends = stack.buffers
            change = {
                k: (ends[k] - old).masked_fill(ends[k] == old, 0) for k, old in floats.items()
            }
            stack.fold("statistics", Vector(change), wide=True)
        if counters := stack.buffers.only(name for name in sent if name not in floats):
            tally.maximum("counters", counters, stack.clients)

    def _keep(self, stack: Stack) -> None:
        if not self.states and not vars(stack.own):
            return
        tensors = {**stack.weights, **stack.buffers} if self.start.personal else {}
        personal = Vector(tensors).only(self.start.personal)
        kept = Vector(flatten("personal", personal) | flatten("own", vars(stack.own)))
        shapes = {k: (len(stack.clients), *t.shape[1:]) for k, t in self.start.kept.items()}
        meaning = "stack.own the names and shapes of client_state, with a client axis"
        expect(kept, shapes, self.shop.parts.algorithm, "after_training", meaning)
        for name, first in self.start.kept.items():
            if kept[name].is_floating_point() and not first.is_floating_point():
                raise HpcflError(
                    f"stack.own.{name.split('/')[1]} starts as a whole number, and would lose its "
                    "fraction; start it at 0.0 in client_state"
                )
        require_finite("personal model", personal, stack.clients)
        self.states.write(stack.clients, kept)

    def _move_states(self, move: Callable[[Any], None], placement: list[np.ndarray]) -> None:
        if self.states and self._world.size > 1:
            with self._clock.section("communication"):
                move(placement)

    def _aggregate(self, combined: Combined, round: Round, placement: list[np.ndarray]) -> Vector:
        sent = self.weights.only(name for name in self.weights if name not in self.start.personal)
        if self._streams or not sent:
            return combined.values.get("update", sent)  # type: ignore[return-value]
        with self._clock.section("communication"):
            rule, seed = self.shop.parts.aggregator, self.shop.seed
            return aggregate(rule, self._updates, placement, round, sent, seed, self._world)

    def _step(self, server: Server, combined: Combined) -> None:
        algorithm, shapes = self.shop.parts.algorithm, shape_of(server.update)
        algorithm.after_round(server)
        self._settle_shared()
        expect(server.update, shapes, algorithm, "after_round", "a Vector like server.update")
        step = server_step(server.update, self._moments, self._options)
        for name, change in step.items():
            self.weights[name].add_(change)
        # Buffers never pass through the server optimiser.
        values: dict[str, Any] = combined.values
        for name, change in values.get("statistics", {}).items():
            self.buffers[name].add_(change)
        for name, largest in values.get("counters", {}).items():
            self.buffers[name].copy_(largest)
        if not sum(tensor.sum() for tensor in self.weights.values()).isfinite():  # type: ignore[union-attr]
            raise DivergedError(
                f"diverged in round {server.round}: the global model is not finite. Lower server.lr"
            )

    def _settle_shared(self) -> None:
        """After a hook, so that the state is just what a checkpoint would give back."""
        vars(self.shared).update(settle(vars(self.shared), self.shop.hardware))

    def _measure_gradients(self, round: Round, stacks: list[np.ndarray], server: Server) -> None:
        """The norm of the plain mean of the clients' gradients, and their variance around it."""
        cohort = len(round.cohort)

        def measure(stack: Stack, tally: Tally) -> None:
            gradient = stack.full_gradient()
            shares = torch.ones_like(stack.train_loss) / cohort
            room = len(stack.clients) / cohort
            tally.add("gradient", gradient, shares, stack.clients, room, wide=True)
            tally.record("square", gradient.map(Tensor.double).squared_norm(), stack.clients)

        with self._clock.section("evaluation"):
            combined = self._visit(round, stacks, measure)
        mean: Any = combined.values["gradient"]
        square = float(mean.squared_norm())
        server.log("gradient_norm", square**0.5)
        server.log("gradient_variance", max(0.0, combined.scalars["square"][1].mean() - square))
