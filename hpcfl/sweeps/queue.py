"""Take some of a sweep's runs in turn, so that one that fails takes no other with it."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from hpcfl.cluster.launch import Order, launch
from hpcfl.errors import InputError, StoppedError
from hpcfl.files import write_json, write_whole
from hpcfl.runs.handover import handover
from hpcfl.runs.ledger import failure_in, mark_failed
from hpcfl.runs.run import Run
from hpcfl.signals import StopSignals
from hpcfl.sweeps.status import OVER


@dataclass(frozen=True)
class Step:
    folder: Path
    order: Order
    config: dict[str, Any]
    after: Path | None
    """The run that it fine-tunes."""


class Batch:
    def __init__(self, steps: Sequence[Step], job: str, report: Callable[[Step], None]) -> None:
        """`report` is called as each step ends, however it does."""
        self._job, self._report = job, report
        self.left = [s for s in steps if not _is_over(s.folder) and not failure_in(s.folder, job)]

    def work(
        self,
        launcher: Sequence[str],
        ranks: int,
        signals: StopSignals,
        watch: Callable[[], None] = lambda: None,
    ) -> None:
        """Until nothing is left, or a signal comes. Ranks start anew only after a failure."""
        while self.left and not signals.asked:
            step = self.left[0]
            if step.after and not _is_pretrained(step.after):
                with contextlib.suppress(OSError):
                    self._share_fate(step, Run(step.after))
                self._report(self.left.pop(0))
            else:
                self._launch(launcher, ranks, signals, watch)

    def give_up(self, cause: str) -> None:
        """Mark the next step as failed."""
        with contextlib.suppress(OSError):  # On a full disk, status says that it left no result.
            mark_failed(self.left[0].folder, self._job, cause)
        self._report(self.left.pop(0))

    def _launch(
        self, launcher: Sequence[str], ranks: int, signals: StopSignals, watch: Callable[[], None]
    ) -> None:
        coming, count = {step.folder for step in self.left}, len(self.left)

        def can_start(step: Step) -> bool:
            return not step.after or step.after in coming or _is_pretrained(step.after)

        def advance(done: int) -> None:
            while count - len(self.left) < done:
                self._report(self.left.pop(0))

        def look(done: int) -> None:
            advance(done)
            watch()

        orders = [step.order for step in itertools.takewhile(can_start, self.left)]
        done, error = launch(orders, launcher, ranks, signals, look)
        advance(done)
        if error is None or signals.asked or not self.left:
            return
        if isinstance(error, StoppedError) or _is_over(self.left[0].folder):
            self._report(self.left.pop(0))
        else:
            self.give_up(str(error))

    def _share_fate(self, step: Step, parent: Run) -> None:
        """A run whose pretraining diverged looks as if it had diverged by itself."""
        result = parent.result
        if parent.status != "diverged" or (parent.path / "model.safetensors").exists():
            why = failure_in(parent.path, self._job) or result.get("error", "it did not finish")
            mark_failed(step.folder, self._job, f"its pretraining, {parent.path.name}: {why}")
            return
        step.folder.mkdir(parents=True, exist_ok=True)
        config = step.config | {"engine": parent.config["engine"]}
        write_json(step.folder / "run.json", parent.record)
        write_whole(step.folder / "config.toml", tomli_w.dumps(config))
        write_whole(step.folder / "metrics.jsonl", (parent.path / "metrics.jsonl").read_bytes())
        write_json(step.folder / "result.json", result | {"pretrained": str(parent.path)})


def _is_pretrained(folder: Path) -> bool:
    try:
        return handover(Run(folder)) is not None
    except InputError:
        return False


def _is_over(folder: Path) -> bool:
    try:
        return Run(folder).status in OVER
    except InputError:
        return False
