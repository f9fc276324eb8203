"""Find the runs under a folder, and read what a report needs of each."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hpcfl.config.overrides import apply, leaves
from hpcfl.errors import InputError
from hpcfl.runs.run import Run

_SWEEP_FORMAT = 1
_MOST_FOLDERS = 100_000
_LARGEST_DRAWN = 1e100
"""Past this, a diverging run's values overflow a figure's axis."""
_RUN_FILES = ("run.json", "result.json", "metrics.jsonl")

Curve = tuple[np.ndarray, np.ndarray]
"""The rounds in which a metric was measured, and its values."""


@dataclass(eq=False)
class Record:
    """One run, or one that a sweep asked for and has not started."""

    name: str
    arm: str | None = None
    asked: dict[str, Any] = field(default_factory=dict)
    """The options that its sweep gave it."""
    status: str = "not started"
    error: str = ""
    warnings: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    """run.json"""
    curves: dict[str, Curve] = field(default_factory=dict)
    time: dict[str, float] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return self.config.get("seed", 0)

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    def score(self, key: str, target: str | None = None) -> float | None:
        """From result.json, or one of its further targets. Only a finished run has any."""
        scores = self.result if target is None else self.result.get("targets", {}).get(target, {})
        value: Any = scores.get(key)
        return float(value) if self.finished and is_number(value) else None


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def gather(folder: Path) -> tuple[list[Record], list[str]]:
    """Every run under the folder, and notes on any that are passed over."""
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {what}; give the folder that --out named for a run or a sweep")
    records: list[Record] = []
    notes = []
    for path in _search(folder):
        if not (path / "sweep.json").is_file():
            records.append(_read(Record(_name(path, folder)), path))
            continue
        listed = _listed(path / "sweep.json")
        records += [_read_entry(entry, path / entry["folder"], folder) for entry in listed]
        known = {path / entry["folder"] for entry in listed}
        if extra := sorted(p for p in path.glob("runs/*") if p not in known and _is_run(p)):
            notes.append(
                f"{len(extra)} run folder(s), such as {_name(extra[0], folder)}, are not in "
                f"sweep.json and are left out. To see them, report on {path / 'runs'}."
            )
    if not records:
        raise InputError(
            f"{folder} holds no runs; give the folder that --out named for a run or a sweep, "
            "or a folder of such folders"
        )
    return records, notes


def _is_run(path: Path) -> bool:
    return (path / "run.json").is_file() or (
        (path / "config.toml").is_file() and any((path / name).is_file() for name in _RUN_FILES)
    )


def _search(top: Path) -> Iterator[Path]:
    """Run folders and sweep folders, each once however many links lead to it."""
    seen: set[Path] = set()
    for place, folders, files in os.walk(top, followlinks=True):
        path, inside = Path(place), sorted(name for name in folders if not name.startswith("."))
        folders.clear()
        if (real := path.resolve()) in seen:
            continue
        seen.add(real)
        if len(seen) + len(inside) > _MOST_FOLDERS:
            raise InputError(f"{top} has over {_MOST_FOLDERS:,} folders; give one nearer the runs")
        if "sweep.json" in files or _is_run(path):
            yield path
        else:
            folders += inside


def _name(path: Path, top: Path) -> str:
    return top.resolve().name if path == top else os.path.relpath(path, top)


def _listed(path: Path) -> list[dict[str, Any]]:
    try:
        sweep = json.loads(path.read_bytes())
        if sweep["format"] > _SWEEP_FORMAT:
            raise InputError(f"{path} was written by a newer hpcfl; upgrade to read it")
        return [
            run | {"folder": Path(run["folder"]), "options": dict(run["options"])}
            for run in sweep["runs"]
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read ({type(error).__name__}: {error}); run the sweep's command "
            f"again, or report on {path.parent / 'runs'}"
        ) from None


def _read_entry(entry: Mapping[str, Any], path: Path, top: Path) -> Record:
    record = Record(_name(path, top), entry.get("arm"), dict(leaves(entry["options"])))
    _read(record, path)
    record.config = record.config or apply({}, list(entry.get("config", {}).items()))
    if record.status in ("not started", "unfinished"):
        # A run that was killed, or refused at its start, has only its sweep's word for it.
        with contextlib.suppress(OSError, ValueError, KeyError):
            failure = json.loads((path / "failure.json").read_bytes())
            if failure["job"] == entry.get("job"):
                record.status, record.error = "failed", str(failure["error"])
    return record


def _read(record: Record, path: Path) -> Record:
    run = Run(path)
    try:
        record.config, record.facts, record.result = run.config, run.record, run.result
    except InputError as error:
        record.status, record.error = "unreadable", str(error)
        return record
    if record.config or record.result:
        record.status = str(record.result.get("status", "unfinished"))
    if record.finished and not record.config:
        record.status, record.error = "unreadable", f"{path} has no config.toml; restore it"
    record.error = record.error or str(record.result.get("error") or "")
    record.warnings = [str(text) for text in record.result.get("warnings") or ()]
    record.time = _time(path, record.result)
    try:
        record.curves = _curves(run.metrics)
    except InputError as error:
        record.warnings.append(f"its curves are left out: {error}")
    return record


def _curves(rows: list[dict[str, Any]]) -> dict[str, Curve]:
    rows = [row for _, row in sorted({row["round"]: row for row in rows}.items())]
    rounds, curves = np.array([row["round"] for row in rows], np.int32), {}
    for name in dict.fromkeys(name for row in rows for name in row if name != "round"):
        try:
            values = np.array([row.get(name) for row in rows], float)  # None becomes NaN.
        except (ValueError, TypeError):
            continue
        if values.ndim == 1 and (known := np.abs(values) < _LARGEST_DRAWN).any():
            curves[name] = (rounds, values) if known.all() else (rounds[known], values[known])
    return curves


def _time(path: Path, result: Mapping[str, Any]) -> dict[str, float]:
    """Seconds by activity. A fine-tuned run's include its pretraining's, or are unknown."""
    time = dict(result.get("time") or {})
    if "pretrained" not in result:
        return time
    origin = Path(result["pretrained"])
    for parent in (path.parent.parent / "pretraining" / origin.name, origin):
        try:
            if before := Run(parent).result.get("time"):
                return {name: time.get(name, 0.0) + before.get(name, 0.0) for name in before | time}
        except InputError:
            continue
    return {}
