"""Where each run stands: from its files, its claim and SLURM's queue. Nothing here is slow."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcfl.cluster import scheduler
from hpcfl.errors import InputError
from hpcfl.runs import claims
from hpcfl.runs.ledger import Entry, Ledger, failure_in
from hpcfl.runs.run import Run

Row = dict[str, Any]
Jobs = Mapping[str, tuple[str, str]]

STATES = ("finished", "running", "queued", "stopped", "diverged", "failed", "killed", "unstarted")
ACTIVE = ("queued", "running")
OVER = ("finished", "diverged")
"""The same command again leaves a run alone in these four states."""


def survey(ledger: Ledger) -> tuple[list[Row], Jobs]:
    """A row for each of a sweep's runs, and those of its jobs that have not ended."""
    # The queue comes first: a job that has left it has written all that it will.
    jobs = scheduler.queue(entry["job"] for entry in ledger.runs if entry.get("job"))
    if local := claims.owner(ledger.folder):
        jobs[f"{scheduler.LOCAL}{local.get('token')}"] = ("RUNNING", "None")
    return [_row(ledger.folder, entry, jobs) for entry in ledger.runs], jobs


def survey_run(run: Run) -> Row:
    entry = {"folder": run.path.name, "arm": None, "options": {}, "config": run.config}
    return _row(run.path.parent, entry, {})


def _row(root: Path, entry: Entry, jobs: Jobs) -> Row:
    folder, job = root / entry["folder"], entry.get("job")
    rounds = entry.get("config", {}).get("rounds")
    row = {"folder": entry["folder"], "arm": entry["arm"], **entry["options"]}
    row |= {"state": None, "round": 0, "rounds": rounds, "seconds_left": None, "job": job}
    claim = claims.owner(folder)
    try:
        result = Run(folder).result
    except InputError as error:
        return row | {"state": "failed", "cause": str(error)}
    status, cause = result.get("status"), result.get("error")
    if status == "finished":
        return row | {"state": status, "round": result.get("rounds", rounds), "cause": None}

    working = folder
    if entry.get("after") and not (folder / "metrics.jsonl").exists():
        working = root / entry["after"]
        claim = claim or claims.owner(working)
    row["round"], logged_at = _last_round(working)
    has_ended = job and job not in jobs and claim and claim.get("job") == job
    if status == "diverged":
        state = status
    elif claim and not (has_ended and scheduler.is_reachable()):
        state, cause = "running", None
        if rounds and (done := row["round"] - claim.get("round", row["round"])) > 0:
            row["seconds_left"] = (logged_at - claim["since"]) / done * (rounds - row["round"])
    elif failure := failure_in(folder, job):
        state, cause = "failed", failure
    elif job and job in jobs:
        state, cause = "queued", None if jobs[job][1] == "None" else jobs[job][1]
    elif status:
        state = status
    elif (working / "config.toml").exists():
        state = "stopped" if Run(working).status in ("stopped", "finished") else "killed"
        cause = _last_words(root, job) or "it ended without a result; the same command resumes it"
    else:
        state, cause = "unstarted", _last_words(root, job)
    return row | {"state": state, "cause": cause}


def _last_round(folder: Path) -> tuple[int, float]:
    """And when it was logged."""
    lines, time = _tail(folder / "metrics.jsonl")
    for line in reversed(lines):
        try:
            return json.loads(line)["round"], time
        except (ValueError, KeyError, TypeError):
            continue
    return 0, time


def _last_words(root: Path, job: str | None) -> str | None:
    """SLURM writes into a job's log why it ended the job."""
    if not job or job.startswith(scheduler.LOCAL):
        return None
    log = Path("jobs", f"{job}_0_log.out")
    lines = [line for line in _tail(root / log)[0] if line.strip()]
    telling = [line for line in lines if "*** JOB" in line or "oom" in line] or lines
    if not telling:
        return f"job {job} left no log: it was cancelled, or its node does not see {root}"
    return f"{telling[-1].strip()} ({log})"


def _tail(path: Path) -> tuple[list[str], float]:
    try:
        with path.open("rb") as file:
            facts = os.fstat(file.fileno())
            file.seek(max(0, facts.st_size - (1 << 14)))
            return file.read().decode(errors="replace").splitlines(), facts.st_mtime
    except OSError:
        return [], 0.0
