"""USR1, TERM and Ctrl-C stop a run, and the same command resumes it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hpcfl.errors import StoppedError

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


class StopSignals:
    """While it is entered, a signal raises StoppedError; inside `deferred`, it sets `asked`."""

    def __init__(self) -> None:
        self.asked = False
        self._defers = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """For work that can save itself first. A second Ctrl-C does not wait for that."""
        self._defers = True
        try:
            yield
        finally:
            self._defers = False

    def _handle(self, number: int, _: object) -> None:
        # SLURM repeats its TERM, which must not break off the stop that the first one began.
        first, self.asked = not self.asked, True
        if (first and not self._defers) or (not first and number == signal.SIGINT):
            raise StoppedError("stopped by a signal; the same command resumes the run")
