"""One run, top to bottom: data, pretraining, fine-tuning, result."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import float32

from hpcfl.clock import Clock
from hpcfl.config.assembly import Assembly, assemble
from hpcfl.config.imports import importing_from
from hpcfl.config.request import Request
from hpcfl.engine.hardware import Hardware, device_warnings, occupy, pick_device, resolve
from hpcfl.errors import STOPPED, HpcflError, StoppedError, print_error
from hpcfl.experiment.admission import Admission, require_base
from hpcfl.experiment.arrival import (
    FRESH_IN,
    Found,
    fresh_mark,
    look,
    needs_only_finetuning,
    source_of_repair,
    take,
)
from hpcfl.experiment.compatibility import (
    changes,
    goes_back,
)
from hpcfl.experiment.finished import is_over, show_result
from hpcfl.experiment.growth import Growth, Newcomer
from hpcfl.experiment.kernels import settle_kernels, settled_by_parent
from hpcfl.experiment.overflow import naming_overflow
from hpcfl.experiment.progress import Display
from hpcfl.experiment.repeatability import (
    BEGAN_WITH,
    Conditions,
    code_changes,
    code_departures,
    conditions,
    departures,
    first_conditions,
)
from hpcfl.experiment.revisions import commits_of, fetch_model, with_model
from hpcfl.experiment.setup import Prepared, set_up
from hpcfl.experiment.target_score import target_score_of
from hpcfl.experiment.training import Training
from hpcfl.mpi.faults import guard
from hpcfl.mpi.startup import connect
from hpcfl.mpi.world import World
from hpcfl.output import surviving_output
from hpcfl.runs import checksums, code
from hpcfl.runs.extension import AsFinished, go_back
from hpcfl.runs.folder import RunFolder
from hpcfl.runs.ledger import is_in_sweep
from hpcfl.runs.result import Result
from hpcfl.runs.run import Run, is_run, open_run, result_of
from hpcfl.runs.to_target import target_score_in
from hpcfl.signals import StopSignals
from hpcfl.spinning import brief_spinning
from hpcfl.watchdog.watch import Watchdog


@surviving_output()
def perform(
    request: Request,
    signals: StopSignals,
    last_words: Callable[[HpcflError], None] = print_error,
    copies: Mapping[str, Path] | None = None,
    listener: Callable[[str], None] | None = None,
) -> Run:
    """Every rank calls this. `last_words` gets an error that must abort the job, not be raised.

    `copies` holds the copy that was loaded in place of each Python file that the config names.
    The first rank gives `listener` each line of the metrics.
    """
    world = connect()
    experiment = Experiment(request, world, copies or {}, listener)
    watchdog = Watchdog(request.out, world, last_words)
    try:
        with guard(world, last_words, experiment.record_failure):
            if any(world.gather(signals.asked)):  # During start-up, perhaps on some ranks only.
                raise StoppedError(STOPPED)
            with signals.urgent():
                experiment.run(signals, watchdog)
    finally:
        watchdog.tidy()
        experiment.folder.release()
    return experiment.folder.run


class Experiment:
    def __init__(
        self,
        request: Request,
        world: World,
        copies: Mapping[str, Path],
        listener: Callable[[str], None] | None,
    ) -> None:
        self._request, self._world, self._copies = request, world, copies
        self.folder, self._display = RunFolder(request.out, listener), Display(world.rank == 0)
        self._clock = Clock()
        self._training = Training(world, self.folder, self._clock, self._display)
        self._earlier = self.folder.run
        """The run in the folder that this job has to agree with."""
        self._result: Result | None = None
        """None unless this job has begun to write to the folder, and has yet to finish."""

    def run(self, signals: StopSignals, watchdog: Watchdog) -> None:
        world, folder = self._world, self.folder
        found = world.first(lambda: look(folder, self._request))
        assembly, parent = self._assemble(found)
        extension = None
        if bool(found.config) and world.first(lambda: goes_back(folder.run, assembly.config)):
            extension, self._earlier = found, AsFinished(folder.path)
            found = world.first(
                lambda: Found(
                    self._earlier.config, result_of(self._earlier), damaged=folder.damaged_files()
                )
            )
            assembly, parent = self._assemble(found)
        elif found.blank and world.first(lambda: self._would_diverge_again(found, assembly)):
            found = replace(found, blank=False)
        with (
            watchdog.watching(assembly.config.engine.stall_minutes),
            naming_overflow(assembly.config),
            folder.noticing_loss(),
        ):
            self._run(assembly, parent, found, extension, signals)

    def _assemble(self, found: Found) -> tuple[Assembly, Run | None]:
        """With the run to fine-tune, if there is one."""
        request, saved = self._request, found.resumed
        pretrained = request.pretrained or source_of_repair(found)
        parent = open_run(pretrained) if pretrained else None
        earlier = settled_by_parent(parent.config, saved) if parent else saved
        assembly = assemble(request.settings, request.objects, earlier, self._copies)
        if parent and is_in_sweep(request.out):  # The pretraining may have had to lower its own.
            assembly = assembly.with_engine(stack_size=parent.config["engine"]["stack_size"])
        if needs_only_finetuning(found, assembly.config.rounds):
            return assembly, self._earlier
        return assembly, parent

    def _go_back(self, found: Found) -> Found:
        take(self.folder, found)
        if place := go_back(self.folder.run):
            self._display.say(f"going back to the finished run; its later rounds are in {place}")
        return look(self.folder, self._request)

    def _would_diverge_again(self, found: Found, assembly: Assembly) -> bool:
        if found.result.status != "diverged":
            return False
        hashes = code.digests(self._request.settings, self._request.digests)
        differs = (pair[1] != "auto" for pair in changes(found.config, assembly.config).values())
        return not (any(differs) or code.changed(self.folder.run, hashes))

    def _run(
        self,
        assembly: Assembly,
        parent: Run | None,
        found: Found,
        extension: Found | None,
        signals: StopSignals,
    ) -> None:
        """`extension` is what the folder holds now, if it is to go back to what was `found`."""
        request, world, folder, saved = self._request, self._world, self.folder, found.resumed
        forerunners = [run for run in (parent, self._earlier if saved else None) if run]
        commits = world.first(lambda: {**(request.commits or {}), **commits_of(forerunners)})
        assembly = self._with_hub_files(assembly, commits)
        admission = Admission(request, folder, self._earlier, self._display)
        stores, init, record = world.first(
            lambda: admission.admit(assembly, parent, bool(saved), commits)
        )
        if extension:
            with signals.deferred():
                found = world.first(lambda: self._go_back(extension))
        edited = world.first(lambda: code.changed(folder.run, record["code"]) if saved else [])
        if world.first(
            lambda: is_over(folder, found, assembly, edited, bool(parent), self._display)
        ):
            return
        world.first(lambda: admission.require_origin(parent, found, assembly))
        are_moved = found.fresh and world.first(lambda: is_run(folder.path))
        if assembly.parts.task.categorical and not are_moved:
            world.first(lambda: folder.refuse_others_predictions(len(assembly.config.all_targets)))
        features = stores.features.model_dump() if stores.features else None
        if features and not are_moved and parent is not self._earlier:
            world.first(lambda: folder.refuse_others_features(features))
        repairs = bool(found.damaged) and assembly.config.rounds == saved["rounds"]
        sums = world.first(lambda: checksums.read(folder.path) if repairs else {})

        engine = world.first(lambda: resolve(assembly.config.engine, world))
        if request.shorter and not saved:
            assembly = assembly.with_engine(**dict(engine))
            older = world.first(lambda: self._engine_to_grow(assembly, record))
            engine = engine.model_copy(update=older)
        kernels = settle_kernels(engine, request, bool(saved), world)
        automatic = request.settings.get("engine", {}).get("device", "auto") == "auto"
        warnings = world.first(lambda: device_warnings(engine, automatic, world)) + kernels.warnings
        engine = engine.model_copy(update={"kernels": kernels.name})
        assembly = assembly.with_engine(**dict(engine))
        with (
            occupy(engine, world) as hardware,
            brief_spinning(int(engine.threads)),
            importing_from(assembly.scope),
        ):
            prepared = set_up(
                assembly,
                stores.paths,
                init,
                parent,
                hardware,
                world,
                self._clock,
                self._display,
                record["data"].get("model.init", ""),
            )
            for line in (*kernels.lines, *(f"warning: {text}" for text in warnings)):
                self._display.say(line)
            if base := prepared.base:
                record["base"] = base.origin
                world.first(lambda: require_base(forerunners, base.origin["hash"]))
            world.wait()  # Nothing is written until every rank has accepted its input.
            with signals.deferred():
                token, place = world.first(lambda: take(folder, found))
            folder.share_claim(token)
            if parent is self._earlier:
                self._finetune_again(prepared, assembly, found, sums)
                return
            if place:
                self._display.say(f"the run that was here is set aside in {place}")
            now = conditions(prepared.config, world.gather(hardware.describe()))
            first = world.first(lambda: first_conditions(folder, found.result, now))
            record |= {} if parent else {BEGAN_WITH: first}
            record |= world.first(lambda: self._code_versions(record["code"]))
            record |= world.first(
                lambda: fresh_mark(folder, request) | code_changes(folder, edited)
            )
            facts = {k: v for k, v in prepared.facts.items() if k != FRESH_IN}  # Not a parent's.
            with signals.deferred():
                settings, record = prepared.config.settings(), {**facts, **record}
                world.first(lambda: folder.begin(settings, record, self._copies, features))
                result = self._result = self._training.blank_result(
                    assembly.parts, prepared, hardware
                )
            growth = world.first(lambda: self._growth(prepared, record, now))
            world.first(lambda: folder.keep_damaged(found.damaged if repairs else ()))
            changed = [*departures(first, now), *code_departures(record)]
            self._training.pretrain(prepared, parent, result, signals, changed, growth)
            result.warnings = [*result.warnings, *warnings]
            if target := target_score_of(assembly, assembly.config.evaluate.target_score):
                timed = assembly.config.system is not None
                result.to_target = world.first(lambda: target.for_result(folder.run.metrics, timed))
            if world.first(lambda: folder.is_restored(sums)):
                result = found.result
            else:
                self._training.finetune(prepared, result)
        with signals.deferred():
            result.status = "finished"
            world.first(lambda: folder.write_result(result))
            self._result = None
        show_result(result, assembly, assembly.config.evaluate.target_score, self._display)

    def record_failure(self, error: HpcflError, cause: BaseException) -> None:
        if self._result:
            result = replace(self._result, status=error.status, error=str(error))
            trace = "".join(traceback.format_exception(cause))
            self.folder.write_failure(result, trace if error.status == "failed" else None)

    def _with_hub_files(self, assembly: Assembly, commits: Mapping[str, str]) -> Assembly:
        """One rank downloads."""
        if (builder := assembly.parts.model).hub is None:
            return assembly
        found = self._world.first(lambda: fetch_model(assembly, commits).build)
        return with_model(assembly, replace(builder, build=found))

    def _code_versions(self, hashes: Mapping[str, str]) -> dict[str, Any]:
        """By these a longer run of the sweep knows whether it may start from this one."""
        if not (hashes and is_in_sweep(self.folder.path)):
            return {}
        resumed = self.folder.run if self.folder.has_checkpoint() else None
        return {code.VERSIONS: code.versions_after(resumed, hashes, self._copies)}

    def _engine_to_grow(self, assembly: Assembly, record: Mapping[str, Any]) -> dict[str, Any]:
        config = assembly.config
        hardware = Hardware(pick_device(config.engine.device, self._world.local_rank), float32)
        newcomer = Newcomer(config, record, conditions(config, [hardware.describe()]), self._copies)
        return newcomer.engine_of_release(self._request.shorter)

    def _growth(
        self, prepared: Prepared, record: Mapping[str, Any], now: Conditions
    ) -> Growth | None:
        shorter, pretraining = self._request.shorter, prepared.pretraining
        if not (shorter and pretraining) or self.folder.has_checkpoint():
            return None
        newcomer = Newcomer(prepared.config, record, now, self._copies)
        return newcomer.choose(shorter, pretraining.score_names())

    def _finetune_again(
        self, prepared: Prepared, assembly: Assembly, found: Found, sums: Mapping[str, int]
    ) -> None:
        """The run stays finished meanwhile. Its result changes only if the weights do."""
        world, folder, result = self._world, self.folder, found.result
        prepared.network.load(folder.run.weights())
        world.first(lambda: folder.keep_damaged(found.damaged))
        again = replace(result, scores=dict(result.scores))
        self._training.finetune(prepared, again)
        if not world.first(lambda: folder.is_restored(sums)):
            result = replace(result, scores=again.scores)
            world.first(lambda: folder.write_result(result))
        show_result(result, assembly, target_score_in(found.config), self._display)
