"""The command line. Commands import what they need when they run, so that --help is quick."""

import os
import sys
import time

import typer

from hpcfl.cli import cluster, data, report, runs
from hpcfl.errors import HpcflError, explain, print_error
from hpcfl.mpi.launcher import launched_rank

app = typer.Typer(
    help="Federated learning and transfer, simulated with MPI.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (runs, data, cluster, report):
    commands.register(app)


def main() -> None:
    speaks = launched_rank() == 0
    try:
        app(prog_name="hpcfl")
    except Exception as cause:
        if os.environ.get("HPCFL_DEBUG"):
            raise
        error = cause if isinstance(cause, HpcflError) else explain(cause)
        if speaks:
            print_error(error)
        else:
            time.sleep(2)  # Once a rank exits, launchers may kill rank 0 before it has spoken.
        sys.exit(error.exit_code)
