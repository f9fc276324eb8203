"""A copy of a run's metrics for TensorBoard. metrics.jsonl stays the record."""

import importlib.util
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hpcfl.errors import InputError
from hpcfl.runs.run import Run


class Board:
    """Writes nothing unless it is enabled and started. One rank starts it."""

    def __init__(self, enabled: bool) -> None:
        if enabled and importlib.util.find_spec("tensorboard") is None:
            raise InputError(
                "tensorboard.enabled: TensorBoard is not installed; "
                "run `pip install tensorboard`, or turn this off"
            )
        self._enabled = enabled
        self._file: Path | None = None

    def start(self, run: Run) -> None:
        """Replace earlier events by the run's rows, so that no round shows twice after a resume."""
        folder = run.path / "tensorboard"
        for stale in folder.glob("events.out.tfevents.*.hpcfl"):
            stale.unlink()
        if not self._enabled:
            return
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        folder.mkdir(exist_ok=True)
        self._file = folder / f"events.out.tfevents.{time.time():.6f}.hpcfl"
        # START makes a TensorBoard that is already open forget the rounds it has read.
        restart = Event(step=0, session_log=SessionLog(status=SessionLog.START))
        self._append([Event(file_version="brain.Event:2"), restart, *map(_event, run.metrics)])

    def log(self, row: Mapping[str, Any]) -> None:
        if self._file is not None:
            self._append([_event(row)])

    def _append(self, events: Iterable[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        assert self._file is not None
        with self._file.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())


def _event(row: Mapping[str, Any]) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event(step=row["round"])
    for name, value in row.items():
        if name != "round" and isinstance(value, int | float):
            event.summary.value.add(tag=name, simple_value=value)
    return event
