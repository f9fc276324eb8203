"""Ask SLURM about its jobs and its limits."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable

from hpcfl.errors import HpcflError

LOCAL = "local-"
"""How the name of a job begins that is a local sweep's process."""


def command(*words: str) -> str:
    # These variables hold a user's own filters, which would hide jobs.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            words, env=variables, capture_output=True, text=True, timeout=120, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HpcflError(f"{words[0]} failed ({error}); try again on a login node") from None
    if done.returncode:
        raise HpcflError(f"{words[0]} failed ({done.stderr.strip()}); try again later")
    return done.stdout


def is_reachable() -> bool:
    return shutil.which("squeue") is not None


def queue(jobs: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The state of each job that has not ended, and the reason for it. It needs no accounting."""
    arrays = sorted({job.partition("_")[0] for job in jobs if not job.startswith(LOCAL)})
    if not arrays or not is_reachable():
        return {}
    try:
        listing = command(
            "squeue", "--noheader", "--all", "--array", "--format=%i|%T|%r", "-j", ",".join(arrays)
        )
    except HpcflError as error:
        if "Invalid job id" in str(error):  # Of a single job that SLURM has forgotten.
            return {}
        raise
    rows = (line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2)
    return {job.strip(): (state, reason) for job, state, reason in rows}


def array_limit() -> int:
    """The most tasks that the site allows in one job array. Without SLURM, its default."""
    if not is_reachable():
        return 1001
    config = command("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=1001))
