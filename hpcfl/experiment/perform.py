"""One run, top to bottom: data, pretraining, fine-tuning, result."""

import importlib.metadata
import platform
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcfl.clock import Clock
from hpcfl.config.assembly import Assembly, assemble
from hpcfl.config.overrides import data_tables
from hpcfl.config.request import Request
from hpcfl.data.store import Store
from hpcfl.engine.hardware import Hardware, occupy, resolve
from hpcfl.errors import STOPPED, DivergedError, HpcflError, StoppedError, explain, print_error
from hpcfl.experiment.finetuning import Target
from hpcfl.experiment.pretraining import Pretraining
from hpcfl.experiment.progress import Display
from hpcfl.experiment.sameness import (
    require_one_name,
    require_same_data,
    require_same_pretraining,
    require_same_run,
)
from hpcfl.experiment.setup import build_network, describe_source, federate
from hpcfl.files import file_digest, write_whole
from hpcfl.models.network import Network
from hpcfl.models.pretrained import fetch
from hpcfl.mpi.faults import guard
from hpcfl.mpi.startup import connect
from hpcfl.mpi.world import World
from hpcfl.runs import checkpoints, code
from hpcfl.runs.folder import RunFolder
from hpcfl.runs.handover import handover
from hpcfl.runs.run import Run, open_run
from hpcfl.signals import StopSignals

_ALWAYS_IN_RESULT = [f"{d}{v}_accuracy" for v in ("", "_validation") for d in ("source", "target")]


def perform(
    request: Request,
    signals: StopSignals,
    last_words: Callable[[HpcflError], None] = print_error,
    copies: Mapping[str, Path] | None = None,
) -> Run:
    """Every rank calls this. `last_words` gets an error that must abort the job, not be raised.

    `copies` holds the copy that was loaded in place of each Python file that the config names.
    """
    world = connect()
    experiment = Experiment(request, world, copies or {})
    try:
        with guard(world, last_words, experiment.record_failure):
            if any(world.gather(signals.asked)):  # During start-up, perhaps on some ranks only.
                raise StoppedError(STOPPED)
            with signals.urgent():
                experiment.run(signals)
    finally:
        experiment.folder.release()
    return experiment.folder.run


def rehearse(assembly: Assembly, stores: Mapping[str, Path]) -> None:
    """Raise what a run would raise before its first round. This uses one core and no GPU."""
    world, config = World(), assembly.config
    engine = config.engine.model_copy(update={"device": "cpu", "threads": 1})
    init = fetch(config.model.init) if config.model.init else None
    with occupy(engine, world) as hardware:
        try:
            _set_up(assembly, stores, init, None, hardware, world, Clock(), Display(False))
        except Exception as cause:
            raise explain(cause) from cause


@dataclass(frozen=True)
class _Cast:
    """All that a run works with, before anything is written."""

    assembly: Assembly
    facts: dict[str, Any]
    network: Network
    initial: dict[str, Any]
    pretraining: Pretraining | None
    targets: dict[str, Target]
    warnings: list[str]


def _set_up(
    assembly: Assembly,
    stores: Mapping[str, Path],
    init: Path | None,
    parent: Run | None,
    hardware: Hardware,
    world: World,
    clock: Clock,
    display: Display,
) -> _Cast:
    if parent:
        source, facts = None, parent.record
    else:
        source = Store(stores["source"])
        facts = describe_source(assembly, source)
    network = build_network(assembly, facts["model"], init, hardware, display)
    initial, pretraining = network.export(), None
    warnings = (handover(parent) or parent).result["warnings"] if parent else []
    if source:
        assembly, federation = federate(assembly, network, source, hardware, world, clock, display)
        pretraining = Pretraining(assembly.config, federation, source, world, clock)
        warnings = federation.warnings
    network.module.to(hardware.device)
    config, task = assembly.config, assembly.parts.task
    targets = {
        place: Target(Store(path), place, network, task, config.finetune, config.seed, hardware)
        for place, path in stores.items()
        if place != "source"
    }
    return _Cast(assembly, facts, network, initial, pretraining, targets, warnings)


class Experiment:
    def __init__(self, request: Request, world: World, copies: Mapping[str, Path]) -> None:
        self._request, self._world, self._copies = request, world, copies
        self.folder, self._display = RunFolder(request.out), Display(world.rank == 0)
        self._clock = Clock()
        self._result: dict[str, Any] = {}
        """Empty until this job has begun to write to the folder."""

    def run(self, signals: StopSignals) -> None:
        request, world, folder, display = self._request, self._world, self.folder, self._display
        saved, before = world.first(lambda: (folder.saved_config(), folder.run.result))
        parent = open_run(request.pretrained) if request.pretrained else None
        assembly = assemble(request.settings, request.objects, parent.config if parent else saved)
        stores, init, record = world.first(lambda: self._admit(assembly, parent, bool(saved)))
        if self._is_over(saved, before, assembly.config.rounds):
            return

        assembly = assembly.with_engine(world.first(lambda: resolve(assembly.config.engine, world)))
        with occupy(assembly.config.engine, world) as hardware:
            cast = _set_up(assembly, stores, init, parent, hardware, world, self._clock, display)
            config, network, targets = cast.assembly.config, cast.network, cast.targets

            world.wait()  # Nothing is written until every rank has accepted its input.
            folder.share_claim(world.first(lambda: folder.claim(saved, before)))
            with signals.deferred():
                record = {**cast.facts, **record}
                world.first(lambda: folder.begin(config.settings(), record, self._copies))
                self._result = self._blank_result(cast.assembly, hardware, cast.warnings)
            if cast.pretraining:
                self._result |= cast.pretraining.run(folder, display, signals, targets)
            elif parent:
                self._inherit(parent, network)
            world.first(lambda: folder.write_weights("model", network.export()))

            with self._clock.section("evaluation"):
                self._transfer(targets, "target", config.finetune.mode)
                if config.finetune.floor:
                    network.load(cast.initial)
                    self._transfer(targets, "untrained", config.finetune.mode)
        with signals.deferred():
            world.first(lambda: folder.write_result({**self._result, "status": "finished"}))
            result, self._result = self._result, {}
        display.result(result)

    def record_failure(self, error: HpcflError, cause: BaseException) -> None:
        if self._result:
            checkpoints.discard_drafts(self.folder.checkpoints)  # That makes room on a full disk.
            self.folder.write_result({**self._result, "status": error.status, "error": str(error)})
            if error.status == "failed":
                trace = "".join(traceback.format_exception(cause))
                write_whole(self.folder.path / "error.log", trace)

    def _admit(
        self, assembly: Assembly, parent: Run | None, resumes: bool
    ) -> tuple[dict[str, Path], Path | None, dict[str, Any]]:
        """Get the stores and starting weights, and refuse anything that differs from before."""
        request, config, run = self._request, assembly.config, self.folder.run
        hashes = code.digests(request.settings, request.digests)
        if parent:
            require_same_pretraining(parent, config)
        if resumes:
            require_same_run(run, config, extends=parent is None)
        for earlier in (parent, resumes and run):
            if earlier and not request.force:
                code.require_same(earlier, hashes)
        for text in config.idle_options():
            self._display.say(f"warning: {text}")
        stores = assembly.prepare_stores(with_source=parent is None)
        init = fetch(config.model.init) if config.model.init else None
        data = {place: path.name for place, path in stores.items()}
        if init:
            data["model.init"] = file_digest(init)
        if parent:
            require_same_data(parent, {k: v for k, v in data.items() if k == "model.init"})
            before, now = data_tables(parent.config), data_tables(config.settings())
            for place in before.keys() & stores.keys():
                if data[place] == parent.record["data"].get(place):
                    require_one_name(place, before[place]["dataset"], now[place]["dataset"])
            data["source"] = parent.record["data"]["source"]
        if resumes:
            require_same_data(run, data)
        return stores, init, {"code": hashes, "data": data}

    def _is_over(self, saved: dict[str, Any], result: dict[str, Any], rounds: int) -> bool:
        if result.get("status") == "diverged":
            raise DivergedError(f"{self.folder.path} has {result['error']}")
        if result.get("status") != "finished" or rounds != saved["rounds"]:
            return False
        self._display.say(f"{self.folder.path} is finished already")
        self._display.result(result)
        return True

    def _inherit(self, parent: Run, network: Network) -> None:
        network.load(parent.weights())
        kept = ("source_", "client_", "rounds", "best_round")
        result = (handover(parent) or parent).result
        self._result |= {k: v for k, v in result.items() if k.startswith(kept)}
        self._result["pretrained"] = str(parent.path)
        self._world.first(lambda: self.folder.copy_metrics(parent, result["rounds"]))

    def _transfer(self, targets: dict[str, Target], prefix: str, mode: str) -> None:
        for number, (place, target) in enumerate(targets.items()):
            outcome = target.finetune(self._world, mode)
            scores = self._result
            if place != "target":
                scores = scores.setdefault("targets", {}).setdefault(place.partition(".")[2], {})
            scores.update({f"{prefix}_{name}": value for name, value in outcome.scores.items()})
            if prefix == "target" and self._world.rank == 0:
                self.folder.write_weights(f"finetuned-{number}", outcome.weights)

    def _blank_result(
        self, assembly: Assembly, hardware: Hardware, warnings: list[str]
    ) -> dict[str, Any]:
        better = dict(assembly.parts.task.better)
        versions = {name: importlib.metadata.version(name) for name in ("hpcfl", "torch", "numpy")}
        return {
            "status": "failed",
            **dict.fromkeys(_ALWAYS_IN_RESULT),
            "metric": next(iter(better)),
            "better": better,
            "warnings": warnings,
            "time": self._clock.seconds,
            "ranks": self._world.size,
            "hardware": hardware.describe(),
            "versions": {
                **versions,
                "python": platform.python_version(),
                "mpi": self._world.library,
            },
        }
