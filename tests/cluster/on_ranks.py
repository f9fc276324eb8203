"""Many runs in one MPI world, as a user's script would make them: `on_ranks.py CASES.json`.

Each rank writes how each case ended to CASES.json.RANK.
"""

import json
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import hpcfl
from hpcfl.experiment import pretraining
from hpcfl.mpi import world
from hpcfl.mpi.startup import connect
from hpcfl.runs.folder import RunFolder


def before(stack, owner, name, action):
    real = getattr(owner, name)

    def both(*arguments, **options):
        action(*arguments)
        return real(*arguments, **options)

    stack.enter_context(mock.patch.object(owner, name, both))


def play(out, settings, stop=None, slow=False, piece=None):
    """`stop` is a round and a signal, which the last rank alone gets."""

    def interrupt(context, state, plan, poll):
        if plan.round == stop[0] and connect().rank == connect().size - 1:
            signal.raise_signal(getattr(signal, stop[1]))

    with ExitStack() as stack:
        if stop:
            before(stack, pretraining, "run_round", interrupt)
        if slow:
            before(stack, RunFolder, "write_result", lambda *_: time.sleep(2.5))
        if piece:
            stack.enter_context(mock.patch.object(world, "PIECE_BYTES", piece))
        try:
            return [0, hpcfl.run(*settings, out=out).status]
        except hpcfl.HpcflError as error:
            return [error.exit_code, str(error)]


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    endings = {name: play(**case) for name, case in cases.items()}
    Path(f"{sys.argv[1]}.{connect().rank}").write_text(json.dumps(endings))
