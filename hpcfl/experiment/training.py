"""A run's pretraining and fine-tuning, and what each adds to its folder and result."""

import importlib.metadata
import platform
from collections.abc import Iterable

from hpcfl.clock import Clock
from hpcfl.engine.hardware import Hardware
from hpcfl.experiment.attack import attack_units
from hpcfl.experiment.growth import Growth
from hpcfl.experiment.memory_advice import advising_on_memory
from hpcfl.experiment.progress import Display
from hpcfl.experiment.setup import Prepared
from hpcfl.heartbeat import Phase, phase
from hpcfl.mpi.world import World
from hpcfl.newer import member
from hpcfl.parts import Parts, ranking
from hpcfl.runs.folder import RunFolder
from hpcfl.runs.handover import handover
from hpcfl.runs.metrics import unit_of
from hpcfl.runs.result import Result, Score
from hpcfl.runs.run import Run
from hpcfl.signals import StopSignals


class Training:
    def __init__(self, world: World, folder: RunFolder, clock: Clock, display: Display) -> None:
        self._world, self._folder, self._clock, self._display = world, folder, clock, display

    def pretrain(
        self,
        prepared: Prepared,
        parent: Run | None,
        result: Result,
        signals: StopSignals,
        changed: list[str],
        growth: Growth | None,
    ) -> None:
        """Or take over the parent's pretraining. Its model ends up in the network, and saved."""
        world, folder = self._world, self._folder
        if pretraining := prepared.pretraining:
            try:
                with advising_on_memory(folder, prepared.config.engine):
                    ending = pretraining.run(folder, signals, prepared.targets, changed, growth)
            finally:
                result.warnings = pretraining.warnings
            result.scores, clients, result.rounds, result.best_round = ending
            result.privacy = pretraining.guarantee()
        elif parent and (pretrained := handover(parent)):
            prepared.network.load(parent.weights())
            result.inherit(pretrained.result, parent.path)
            world.first(lambda: folder.copy_metrics(parent, result.rounds or 0))
        world.first(lambda: self._write_model(prepared, parent))
        world.first(
            lambda: folder.copy_clients(parent) if parent else folder.write_clients(clients)
        )

    def _write_model(self, prepared: Prepared, parent: Run | None) -> None:
        state = prepared.network.module.state_dict()
        with self._folder.replacing_model(parent):
            if prepared.pretraining and (tensors := prepared.pretraining.method_tensors):
                self._folder.write_method(tensors)
            if prepared.pretraining and (tally := prepared.pretraining.tally):
                self._folder.write_tested(tally, each=not prepared.config.privacy)
            if base := prepared.base:
                trained = {name: tensor for name, tensor in state.items() if name not in base.names}
                self._folder.write_trained(trained, base.adapter_config)
            else:
                self._folder.write_weights(state)

    def finetune(self, prepared: Prepared, result: Result) -> None:
        """From the pretrained weights, and then for the floor from the initial ones."""
        options = prepared.config.finetune

        def warn(texts: Iterable[str]) -> None:
            for text in dict.fromkeys(texts):
                self._display.say(f"warning: {text}")
                result.warnings = [*result.warnings, text]

        warn(text for target in prepared.targets for text in target.warnings)
        with self._clock.section("evaluation"):
            for subject in ["target", "untrained"] if options.floor else ["target"]:
                if subject == "untrained":
                    prepared.network.load(prepared.initial_weights)
                for number, target in enumerate(prepared.targets):
                    with phase(Phase.STEPPING):
                        finetuned = target.finetune(self._world, options.mode)
                    floor = "without pretraining, " * (subject == "untrained")
                    warn(floor + text for text in finetuned.warnings)
                    for name, value in finetuned.scores.items():
                        result.scores[Score(subject, name, target.name)] = value
                    if subject == "target" and self._world.rank == 0:
                        weights = finetuned.weights
                        if prepared.base:
                            weights = prepared.base.left_out_of(weights, prepared.network)
                        self._folder.write_weights(weights, number)
                        self._folder.write_tested(finetuned.tally, number, target.name)

    def blank_result(self, parts: Parts, prepared: Prepared, hardware: Hardware) -> Result:
        task, packages = parts.task, ("hpcfl", "torch", "numpy", *parts.model.packages)
        versions = {name: importlib.metadata.version(name) for name in packages}
        versions |= {"python": platform.python_version(), "mpi": self._world.library}
        units = {name: unit_of(name, member(task, "metric_units")) for name in task.better}
        better = {**task.better, **{name: ranking.BETTER[name] for name in prepared.added}}
        units |= {name: ranking.UNITS[name] for name in prepared.added}
        return Result(
            metric=next(iter(task.better)),
            better=better | dict(parts.attack.better if parts.attack else {}),
            units=units | attack_units(parts.attack),
            attack_metrics=list(attack_units(parts.attack)),
            time=self._clock.seconds,
            machine={
                "ranks": self._world.size,
                "hardware": hardware.describe(),
                "versions": versions,
            },
        )
