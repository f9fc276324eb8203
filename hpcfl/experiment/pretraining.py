"""The rounds of one run, with their evaluation, early stopping and checkpoints."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcfl.clock import Clock
from hpcfl.config.schema import Config
from hpcfl.data.store import Store
from hpcfl.engine.evaluation import evaluate, evaluate_clients
from hpcfl.engine.federation import Federation
from hpcfl.engine.feed import Feed
from hpcfl.engine.named_tensors import unflatten
from hpcfl.errors import DivergedError, InputError, StoppedError
from hpcfl.experiment.early_stopping import Selection
from hpcfl.experiment.finetuning import Target
from hpcfl.experiment.progress import Display
from hpcfl.mpi.world import World
from hpcfl.runs import checkpoints
from hpcfl.runs.folder import RunFolder
from hpcfl.runs.tensorboard import Board
from hpcfl.signals import StopSignals


class Pretraining:
    def __init__(
        self, config: Config, federation: Federation, source: Store, world: World, clock: Clock
    ) -> None:
        self._config, self._federation, self._world, self._clock = config, federation, world, clock
        shop = self._shop = federation.shop
        self._feeds = {
            name: Feed(split, shop.network.inputs, shop.hardware, clock)
            for name, split in source.splits.items()
            if name != "train"
        }
        self._selection = Selection(config.evaluate.patience, shop.parts.task.better)
        self._log_prior = self._shared_prior() if config.loss.share_prior else None
        self.round = 0
        self._board = Board(config.tensorboard)
        if config.evaluate.patience:
            self._check_early_stopping()

    def run(
        self,
        folder: RunFolder,
        display: Display,
        signals: StopSignals,
        probes: Mapping[str, Target],
    ) -> dict[str, Any]:
        """Go on from the last checkpoint. Leaves the weights to hand over in the network."""
        config, federation, world = self._config, self._federation, self._world
        self._resume(folder, display)
        saved_at, warned = time.monotonic(), len(federation.warnings)
        federation.wants_to_stop = lambda: signals.asked
        federation.wants_to_save = lambda: (
            time.monotonic() - saved_at > 60 * config.checkpoint.minutes
        )
        with signals.deferred(), display.rounds(self.round, config.rounds) as show:
            while not self._done():
                row = self._next_round(probes)
                saves = self._done() or federation.stopping or federation.saving
                saves |= _due(self.round, config.checkpoint.every)
                with self._clock.section("saving"):
                    if world.rank == 0:
                        folder.log(row, durably=saves)
                        self._board.log(row)
                    if saves:
                        self._save(folder)
                        saved_at = time.monotonic()
                show(row)
                for text in federation.warnings[warned:]:
                    display.say(f"warning: round {self.round}: {text}")
                warned = len(federation.warnings)
                if federation.stopping:
                    break
        if any(world.gather(signals.asked)):
            raise StoppedError(
                f"stopped after round {self.round}; the same command resumes the run"
            )
        return self._hand_over(display)

    def _done(self) -> bool:
        return self.round >= self._config.rounds or self._selection.exhausted

    def _next_round(self, probes: Mapping[str, Target]) -> dict[str, Any]:
        number, options, clock = self.round + 1, self._config.evaluate, self._clock
        scheduled = _due(number, options.every)
        measures = scheduled or number == self._config.rounds
        began, evaluating = time.perf_counter(), clock.seconds["evaluation"]
        with clock.section("training"):
            metrics = self._federation.run_round(number, measures and options.gradient_statistics)
        seconds = time.perf_counter() - began - (clock.seconds["evaluation"] - evaluating)
        row, model = {"round": number, "seconds": seconds, **metrics}, self._federation.model()
        with clock.section("evaluation"):
            if measures:
                row |= self._scores(model)
            # An extra evaluation after the last round must not change how an extension goes.
            if scheduled:
                self._selection.offer(number, row, model)
            if _due(number, options.probe_every):
                self._load(model)
                for place, target in probes.items():
                    row |= self._probe(place, target)
        self.round = number
        return row

    def _probe(self, place: str, target: Target) -> dict[str, float]:
        """The target must not decide anything about pretraining, not even its end."""
        try:
            scores = target.finetune(self._world, "head").scores
        except DivergedError as error:
            if (text := f"a probe has no score: {error}") not in self._federation.warnings:
                self._federation.warnings.append(text)
            return {}
        prefix = "probe" + place.removeprefix("targets").removeprefix("target")
        return {f"{prefix}_{name}": value for name, value in scores.items()}

    def _scores(self, model: Mapping[str, Tensor]) -> dict[str, float]:
        network, task, scores = self._shop.network, self._shop.parts.task, {}
        self._load(model)
        for split in ("validation", "test"):
            if split in self._feeds:
                found = evaluate(network, task, self._feeds[split], self._world)
                scores.update({f"{split}_{name}": value for name, value in found.items()})
        if "client_test" in self._feeds:
            feed = self._feeds["client_test"]
            scores |= evaluate_clients(network, task, feed, self._world, self._personal)
            self._load(model)
        return scores

    def _personal(self, client: int) -> dict[str, Tensor]:
        if not self._federation.start.model_is_personal:
            return {}
        kept = self._federation.states.read(np.array([client]), self._shop.hardware.device)
        return self._with_prior({k: v[0] for k, v in unflatten("personal", kept).items()})

    def _load(self, model: Mapping[str, Tensor]) -> None:
        self._shop.network.load(self._with_prior(model))

    def _with_prior(self, model: Mapping[str, Tensor]) -> dict[str, Tensor]:
        model, network = dict(model), self._shop.network
        if self._log_prior is not None:
            bias = network.names_in(network.head)[1]
            if bias in model:
                model[bias] = model[bias] + self._log_prior
        return model

    def _shared_prior(self) -> Tensor:
        """tau * log of the mixture of all clients' class priors."""
        shop, split = self._shop, self._shop.feed.split
        shares = np.repeat(shop.population_weights / split.sizes, split.sizes)
        labels = split.take("y", np.arange(len(split)))
        mixture = np.bincount(labels, shares, shop.network.outputs).clip(min=1e-12)
        return shop.feed.put(self._config.loss.tau * np.log(mixture)).to(shop.hardware.dtype)

    def _hand_over(self, display: Display) -> dict[str, Any]:
        best = self._selection
        if best.model:
            display.say(f"handing over the weights of round {best.round}, the best on validation")
        with self._clock.section("evaluation"):
            scores = self._scores(best.model or self._federation.model())
        named = {
            k if k.startswith("client_") else f"source_{k.removeprefix('test_')}": v
            for k, v in scores.items()
        }
        return {"rounds": self.round, "best_round": best.round if best.model else None, **named}

    def _save(self, folder: RunFolder) -> None:
        state = self._federation.state() | self._selection.state()
        arrays = {name: tensor.cpu().numpy() for name, tensor in state.items()}
        notes = {"warnings": self._federation.warnings, "time": self._clock.seconds}
        checkpoint = checkpoints.Checkpoint(self.round, arrays, self._federation.states.rows, notes)
        checkpoints.save(folder.checkpoints, checkpoint, self._world)

    def _resume(self, folder: RunFolder, display: Display) -> None:
        found = checkpoints.load(folder.checkpoints, self._world, display.say)
        if found is not None:
            state = {name: torch.from_numpy(array).clone() for name, array in found.state.items()}
            self._federation.restore(state)
            self._selection.restore(state)
            self._federation.states.rows = found.clients
            self._federation.warnings[:] = found.notes["warnings"]
            self._clock.seconds.update(found.notes["time"])
            self.round = found.round
            display.say(f"resuming after round {found.round}")
        if missing := self._world.first(lambda: folder.rewind(self.round)):
            display.say(f"warning: metrics.jsonl has lost {missing} of its rows")
        self._world.first(lambda: self._board.start(folder.run))

    def _check_early_stopping(self) -> None:
        if "validation" not in self._feeds or not self._config.evaluate.every:
            raise InputError(
                "evaluate.patience: early stopping looks only at source validation data; "
                "set source.validation to a share such as 0.1, and evaluate.every above 0"
            )
        if self._federation.start.model_is_personal:
            raise InputError(
                "evaluate.patience: it would judge the global model, and this algorithm keeps "
                "part of that with the clients; remove it"
            )


def _due(round: int, every: int | None) -> bool:
    return bool(every and round % every == 0)
