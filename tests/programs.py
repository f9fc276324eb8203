"""Run hpcfl, or a script, as a user would: in processes of its own."""

import os
import subprocess
import sys

from hpcfl.cluster.launch import mpiexec

ENVIRONMENT = {
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "UCX_TLS": "self,sm",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def python(*arguments, ranks=None, env=None, cwd=None, timeout=300):
    """With `ranks`, under mpiexec."""
    launcher = [mpiexec(), "-n", str(ranks)] if ranks else []
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        env=ENVIRONMENT | dict(os.environ) | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def hpcfl(*arguments, **options):
    return python("-m", "hpcfl", *arguments, **options)
