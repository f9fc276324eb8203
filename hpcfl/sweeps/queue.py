"""Take some of a sweep's runs in turn, so that one that fails takes no other with it."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from hpcfl.cluster.launch import launch
from hpcfl.config.request import PackedRequest
from hpcfl.errors import InputError, StoppedError
from hpcfl.runs.failures import failure_in, mark_failed
from hpcfl.runs.folder import share_divergence
from hpcfl.runs.handover import handover
from hpcfl.runs.result import OVER
from hpcfl.runs.run import Run, has_model, result_of
from hpcfl.signals import StopSignals


class Queue:
    def __init__(
        self, requests: Sequence[PackedRequest], job: str, report: Callable[[PackedRequest], None]
    ) -> None:
        """`report` is called as each request ends, however it does."""
        self._job, self._report = job, report
        self.left = [r for r in requests if not _is_over(r.out) and not failure_in(r.out, job)]

    def work(
        self,
        launcher: Sequence[str],
        ranks: int,
        signals: StopSignals,
        watch: Callable[[], None] = lambda: None,
    ) -> None:
        """Until nothing is left, or a signal comes. Ranks start anew only after a failure."""
        while self.left and not signals.asked:
            request = self.left[0]
            if request.pretrained and not _is_pretrained(request.pretrained):
                with contextlib.suppress(OSError):
                    self._share_fate(request, Run(request.pretrained))
                self._report(self.left.pop(0))
            else:
                self._launch(launcher, ranks, signals, watch)

    def give_up(self, cause: str) -> None:
        """Mark the next request as failed."""
        with contextlib.suppress(OSError):  # On a full disk, status says that it left no result.
            mark_failed(self.left[0].out, self._job, cause)
        self._report(self.left.pop(0))

    def _launch(
        self, launcher: Sequence[str], ranks: int, signals: StopSignals, watch: Callable[[], None]
    ) -> None:
        coming, count = {request.out for request in self.left}, len(self.left)

        def can_start(request: PackedRequest) -> bool:
            return (
                not request.pretrained
                or request.pretrained in coming
                or _is_pretrained(request.pretrained)
            )

        def advance(done: int) -> None:
            while count - len(self.left) < done:
                self._report(self.left.pop(0))

        def look(done: int) -> None:
            advance(done)
            watch()

        ready = list(itertools.takewhile(can_start, self.left))
        done, error = launch(ready, launcher, ranks, signals, look)
        advance(done)
        if error is None or signals.asked or not self.left:
            return
        if isinstance(error, StoppedError) or _is_over(self.left[0].out):
            self._report(self.left.pop(0))
        else:
            self.give_up(str(error))

    def _share_fate(self, request: PackedRequest, parent: Run) -> None:
        """Of a run whose pretraining has given no model."""
        result = result_of(parent)
        if result.status == "diverged" and not has_model(parent):
            share_divergence(parent, request.out, request.settings)
        else:
            why = failure_in(parent.path, self._job) or result.error or "it did not finish"
            mark_failed(request.out, self._job, f"its pretraining, {parent.path.name}: {why}")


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
