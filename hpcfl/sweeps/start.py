"""Start a sweep: check everything, then run what is left, here or through SLURM."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from hpcfl.cluster import scheduler
from hpcfl.cluster.launch import Order, local_launcher
from hpcfl.cluster.slurm import Site
from hpcfl.config.assembly import assemble
from hpcfl.config.request import Request
from hpcfl.errors import InputError, StoppedError
from hpcfl.experiment.progress import Display, show
from hpcfl.runs import claims
from hpcfl.runs.ledger import Ledger, failure_in
from hpcfl.runs.run import Run
from hpcfl.signals import StopSignals
from hpcfl.sweeps import plan, snapshot
from hpcfl.sweeps.grid import Point
from hpcfl.sweeps.queue import Batch, Step
from hpcfl.sweeps.status import ACTIVE, OVER, survey


class Sweeping:
    def __init__(
        self,
        points: Sequence[Point],
        out: Path,
        ranks: int | None,
        slurm: Mapping[str, Any] | None,
        force: bool,
    ) -> None:
        """Without a table of `slurm` options, the runs are local."""
        self._out, self._ranks, self._force = out, ranks or 1, force
        self._site = None if slurm is None else Site(slurm, out, ranks)
        self._launcher = [] if self._site else local_launcher(self._ranks)
        self._say = Display(True).say
        if out.is_file() or (out / "run.json").exists():
            raise InputError(f"--out {out} is a file or a single run; name a folder for the sweep")
        self._candidates = plan.check(points, out)
        self._labels = {c.request.out: str(c.point) for c in self._candidates}
        idle = (text for c in self._candidates for text in c.assembly.config.idle_options())
        for text in dict.fromkeys(idle):
            self._say(f"warning: {text}")

    def show(self) -> None:
        """What `start` would do. No store is built, and the sweep's folder is not touched."""
        ledger, states = self._enter()
        units = plan.arrange(self._candidates, ledger, states)
        parents = {entry["folder"]: entry.get("after") for entry in ledger.runs}
        for candidate in self._candidates:
            folder = candidate.entry["folder"]
            shares = f"  (fine-tunes {parents[folder]})" if parents[folder] else ""
            self._say(f"{folder}  {states[folder]}  {candidate.point}{shares}")
        self._say(self._summary(states))
        if self._site and units:
            self._say(self._site.show(len(units)))

    def start(self) -> None:
        if self._site and not scheduler.is_reachable():
            raise InputError(
                "--cluster slurm: SLURM's commands are not on the PATH; "
                "start the sweep on a login node, or leave that out to run it here"
            )
        with StopSignals() as signals:
            with signals.urgent():
                plan.prepare(self._candidates, *self._enter())
            with self._claim() as token:
                with signals.urgent():
                    ledger, states = self._enter()
                    work = self._work(plan.arrange(self._candidates, ledger, states))
                ledger.save()
                self._say(self._summary(states))
                if self._site:
                    self._site.submit(work, ledger, self._say)
                else:
                    self._run_here(work, ledger, f"{scheduler.LOCAL}{token}", signals)

    def _enter(self) -> tuple[Ledger, dict[str, str]]:
        """The ledger with this sweep's runs added, and each folder's state."""
        ledger = Ledger(self._out)
        code = {k: v for c in self._candidates for k, v in c.request.digests.items()}
        changed = [name for name, digest in code.items() if ledger.code.get(name, digest) != digest]
        if changed and not self._force:
            raise InputError(
                f"{changed[0]} has changed since the sweep in {self._out} began. Put it back "
                "(files are kept in the sweep's code folder), choose another folder, or insist "
                "with --force, which keeps the finished runs as they are"
            )
        ledger.code |= code
        ledger.add([dict(candidate.entry) for candidate in self._candidates])
        asked = ledger.runs[-len(self._candidates) :]
        for candidate, entry in zip(self._candidates, asked, strict=True):
            candidate.entry["after"] = entry.get("after")
        return ledger, {row["folder"]: row["state"] for row in survey(ledger)[0]}

    @contextlib.contextmanager
    def _claim(self) -> Iterator[str]:
        claim = claims.Claim(self._out)
        try:
            self._out.mkdir(parents=True, exist_ok=True)
            rival = claim.take()
        except (PermissionError, NotADirectoryError) as error:
            raise InputError(f"cannot write to {self._out} ({error}); choose another") from None
        if rival:
            raise InputError(
                f"another sweep is using {self._out} ({claims.describe(rival)}); wait for it"
            )
        try:
            yield claim.token
        finally:
            claim.release()

    def _work(self, units: Sequence[plan.Unit]) -> list[tuple[list[Step], str | None]]:
        """Each unit's steps, and the job that it must wait for."""
        copies = snapshot.take((r for unit in units for r in unit.requests), self._out / "code")
        return [([self._step(r, copies) for r in unit.requests], unit.waits_for) for unit in units]

    def _step(self, request: Request, copies: dict[str, Path]) -> Step:
        order = Order(cloudpickle.dumps(request), request.out / "output.log", copies)
        heir = request.pretrained is not None
        config = assemble(request.settings, request.objects).config.settings() if heir else {}
        return Step(request.out, order, config, request.pretrained)

    def _summary(self, states: dict[str, str]) -> str:
        counts = Counter(states[folder] for folder in {c.entry["folder"] for c in self._candidates})
        kept = {state: counts[state] for state in OVER + ACTIVE if counts[state]}
        words = [f"{counts.total() - sum(kept.values())} to start"]
        words += [f"{count} {state}" for state, count in kept.items()]
        return f"{counts.total()} run(s) in {self._out}: {', '.join(words)}"

    def _run_here(
        self,
        work: list[tuple[list[Step], str | None]],
        ledger: Ledger,
        job: str,
        signals: StopSignals,
    ) -> None:
        for held, other in work:
            if other:
                self._say(f"{len(held)} run(s) need job {other}'s pretraining; start them after it")
        steps = [step for unit, other in work if not other for step in unit]
        ledger.assign({str(step.folder.relative_to(self._out)): job for step in steps})
        places = {step.folder: number for number, step in enumerate(steps, 1)}

        def report(step: Step) -> None:
            label = self._labels.get(step.folder, "shared pretraining") or step.folder.name
            outcome = _outcome(step.folder, job)
            self._say(f"[{places[step.folder]}/{len(steps)}] {label}: {outcome}")

        batch = Batch(steps, job, report)
        batch.work(self._launcher, self._ranks, signals)
        if batch.left:
            raise StoppedError("stopped by a signal; the same command goes on with the sweep")


def _outcome(folder: Path, job: str) -> str:
    if failure := failure_in(folder, job):
        return f"failed: {failure}"
    result = Run(folder).result
    if result.get("status") != "finished":
        return result.get("error", "it left no result")
    metric = result["metric"]
    scores = {place: result.get(f"{place}_{metric}") for place in ("source", "target")}
    shown = (f"{k} {metric} {show(metric, v)}" for k, v in scores.items() if v is not None)
    return ", ".join(shown) or "finished"
