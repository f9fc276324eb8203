"""Keep a run, and the runs of a sweep, at one commit of each name on the hub."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from hpcfl.config.assembly import Assembly
from hpcfl.models import pretrained
from hpcfl.models.builder import Builder
from hpcfl.parts import Parts
from hpcfl.runs.run import Run


def commits_of(runs: Iterable[Run]) -> dict[str, str]:
    """Those that the runs began with, by the value of `model.name` or `model.init`."""
    commits: dict[str, str] = {}
    for run in runs:
        record = run.record
        found = {
            "name": record.get("base", {}).get("revision"),
            "init": record.get("init_revision"),
        }
        for option, commit in found.items():
            if commit and (name := run.config.get("model", {}).get(option)):
                commits.setdefault(name, commit)
    return commits


def with_model(assembly: Assembly, builder: Builder) -> Assembly:
    return replace(assembly, parts=Parts(**{**vars(assembly.parts), "model": builder}))


def fetch_model(assembly: Assembly, commits: Mapping[str, str]) -> Builder:
    return assembly.parts.model.at(commits.get(assembly.config.model.name))


def fetch_init(assembly: Assembly, commits: Mapping[str, str]) -> Path | None:
    init = assembly.config.model.init
    return pretrained.fetch(init, commits.get(init)) if init else None
