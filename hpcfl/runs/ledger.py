"""sweep.json: every run that was ever asked for in a sweep folder, and the job it was given to."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hpcfl.errors import InputError
from hpcfl.files import write_json, write_whole

FORMAT = 1
FAILURE = "failure.json"
_PARTS = ("model.", "algorithm.", "task.", "server.sampler.", "server.aggregator.")

Entry = dict[str, Any]
"""`folder`, `arm` and `options` are for any reader. `config` is flat, `given` names the options
that the user set, `pretraining` identifies all that comes before fine-tuning, `after` is the
folder of the run that it fine-tunes, and `job` is where it was last sent."""


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / "sweep.json"
        try:
            content = json.loads(self.file.read_bytes())
            if content["format"] > FORMAT:
                raise InputError(f"{self.file} was written by a newer hpcfl; upgrade to use it")
            self.runs: list[Entry] = [{**e, "folder": e["folder"]} for e in content["runs"]]
            self.code: dict[str, str] = content.get("code", {})
        except (FileNotFoundError, NotADirectoryError):
            self.runs, self.code = [], {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.file} cannot be read ({error!r}); remove it, and give the sweep's "
                "commands again: they find the finished runs"
            ) from None

    def add(self, entries: list[Entry]) -> None:
        """A run that is asked for again keeps its job."""
        before = {entry["folder"]: entry for entry in self.runs}
        for entry in entries:
            old = before.get(entry["folder"], {})
            entry.update({key: old[key] for key in ("job", "after") if key in old})
        asked = {entry["folder"] for entry in entries}
        self.runs = [entry for entry in self.runs if entry["folder"] not in asked] + entries
        arms = defaultdict(list)
        for entry in self.runs:
            arms[entry["arm"]].append(entry)
        for arm in arms.values():
            _tell_apart(arm)

    def assign(self, jobs: dict[str, str]) -> None:
        """Record the job of each of these folders."""
        for entry in self.runs:
            if entry["folder"] in jobs:
                entry["job"] = jobs[entry["folder"]]
        self.save()

    def save(self) -> None:
        write_json(self.file, {"format": FORMAT, "code": self.code, "runs": self.runs})


def mark_failed(folder: Path, job: str, cause: str) -> None:
    """For status: a run that is killed, or refused at its start, writes no result of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / FAILURE, json.dumps({"job": job, "error": cause}))


def failure_in(folder: Path, job: str | None) -> str | None:
    """Why the run failed in that job, if it did."""
    try:
        failure = json.loads((folder / FAILURE).read_bytes())
    except (OSError, ValueError):
        return None
    return failure["error"] if failure["job"] == job else None


def _tell_apart(entries: list[Entry]) -> None:
    """An option that differs from one command to the next has been swept too."""
    swept = _union(entry["options"] for entry in entries)
    for key in _union(entry["given"] for entry in entries):
        values = [entry["config"].get(key) for entry in entries]
        if key.startswith(_PARTS):  # Another part has other options, and that is no difference.
            values = [value for value in values if value is not None]
        if key not in swept and any(value != values[0] for value in values):
            swept.append(key)
    for entry in entries:
        config = entry["config"]
        entry["options"] = {
            key: config.get(key) for key in swept if key in config or not key.startswith(_PARTS)
        }


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in group))
