"""Start local ranks for a request, and pass signals and errors between them and the caller."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import cloudpickle

from hpcfl.config.request import Request
from hpcfl.errors import HpcflError, InputError, StoppedError
from hpcfl.runs.signals import STOP_SIGNALS

# Set in the environment, since each MPI rejects the other's flags.
_LAUNCHER_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def mpiexec() -> str:
    """The launcher beside Python comes first, as mpi4py looks there first for the library."""
    beside = str(Path(sys.executable).parent)
    for folders in (beside, None):
        for name in ("mpiexec", "mpirun"):
            if found := shutil.which(name, path=folders):
                return found
    raise InputError(
        "several ranks need an MPI, and there is no mpiexec; load your site's MPI module, "
        "install hpcfl with its mpich extra, or leave out -n"
    )


def launch(request: Request, ranks: int) -> None:
    """Returns when the run has finished, and raises its error otherwise."""
    environment = _LAUNCHER_SETTINGS | dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    if sys.stdout.isatty():  # The ranks write to a pipe, and the launcher copies it here.
        environment |= {"FORCE_COLOR": "1", "COLUMNS": str(shutil.get_terminal_size().columns)}
    if ranks > (os.cpu_count() or 1):
        environment.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    with tempfile.TemporaryDirectory(prefix="hpcfl-") as scratch:
        folder = Path(scratch)
        (folder / "request").write_bytes(cloudpickle.dumps(request))
        command = [mpiexec(), "-n", str(ranks), sys.executable, "-m", "hpcfl.cluster.rank", scratch]
        exit_code, signalled = _supervise(command, environment)
        if (folder / "error").exists():
            raise pickle.loads((folder / "error").read_bytes())
    if exit_code and signalled:
        raise StoppedError("stopped by a signal; the same command resumes the run")
    if exit_code:
        raise HpcflError(
            f"a rank died (mpiexec ended with code {exit_code}), perhaps for lack of memory; "
            "the same command resumes from the last checkpoint"
        )


def _supervise(command: list[str], environment: dict[str, str]) -> tuple[int, bool]:
    """USR1 is the one signal that every launcher passes on. A second Ctrl-C ends the ranks."""
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        impatient = number == signal.SIGINT and number in received
        received.append(number)
        process.send_signal(signal.SIGTERM if impatient else signal.SIGUSR1)
        if impatient:
            threading.Timer(2, process.kill).start()

    sys.stdout.flush()
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    ) as process:
        in_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, forward) for number in STOP_SIGNALS if in_main}
        try:
            return process.wait(), bool(received)
        finally:
            process.terminate()
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
