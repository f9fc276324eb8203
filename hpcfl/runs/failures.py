"""What a sweep's job notes in a run's folder, of troubles that the run cannot record itself."""

import json
from pathlib import Path

from hpcfl.files import write_json, write_whole
from hpcfl.runs import checkpoints
from hpcfl.runs.folder import RunFolder

_FAILURE, _REQUEUES = "failure.json", ".requeues.json"


def mark_failed(folder: Path, job: str, cause: str) -> None:
    """For status: a run that is killed, or refused at its start, writes no result of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / _FAILURE, json.dumps({"job": job, "error": cause}))


def failure_in(folder: Path, job: str | None) -> str | None:
    """Why the run failed in that job, if it did."""
    try:
        failure = json.loads((folder / _FAILURE).read_bytes())
        return str(failure["error"]) if failure["job"] == job else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def count_stall(folder: Path, job: str) -> int:
    """At a time limit: how many of the job's in a row have found the run at one checkpoint."""
    position = [job, checkpoints.newest(RunFolder(folder).checkpoints)]
    try:
        before = json.loads((folder / _REQUEUES).read_bytes())
    except (OSError, ValueError):
        before = {}
    count = before["stalls"] + 1 if before.get("at") == position else 0
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / _REQUEUES, {"at": position, "stalls": count})
    return count
