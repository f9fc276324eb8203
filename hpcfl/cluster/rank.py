"""The program of a rank that `launch` started. Its argument is the launch's private folder."""

import json
import os
import pickle
import sys
import threading
from pathlib import Path

from hpcfl.config.imports import demote_working_folder
from hpcfl.config.request import PackedRequest
from hpcfl.errors import HpcflError, explain
from hpcfl.files import write_whole
from hpcfl.mpi.faults import guard
from hpcfl.mpi.launcher import launched_rank
from hpcfl.mpi.startup import connect
from hpcfl.signals import StopSignals, ignore_stop_signals


def main(folder: Path) -> None:
    def hand_back(error: HpcflError) -> None:
        write_whole(folder / "error", json.dumps([type(error).__name__, str(error)]))

    def count(mark: bytes) -> None:
        if world.rank == 0:
            with (folder / "done").open("ab") as file:
                file.write(mark)

    ignore_stop_signals()
    if launched_rank() == 0:
        threading.Thread(target=_end_with_caller, args=[os.dup(0)], daemon=True).start()
    try:
        with StopSignals() as signals:
            world = connect()
            count(b"")
            with guard(world, hand_back):
                from hpcfl.experiment.perform import perform

                requests: list[PackedRequest] = pickle.loads((folder / "requests").read_bytes())
                world.wait()
            for packed in requests:
                with guard(world, hand_back):
                    _redirect(packed.log)
                    request = packed.unpack()
                    world.wait()
                perform(request, signals, hand_back, packed.copies)
                count(b".")
    except Exception as error:
        # The exit code stays 0: for any other, launchers print a page of their own.
        hand_back(explain(error))


def _end_with_caller(lifeline: int) -> None:
    """The launcher ends the other ranks in turn. One that passes on no input sends no byte."""
    if os.read(lifeline, 1) and not os.read(lifeline, 1):
        os._exit(1)


def _redirect(log: Path | None) -> None:
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())


if __name__ == "__main__":
    demote_working_folder()  # A rank must import what its caller would.
    main(Path(sys.argv[1]))
