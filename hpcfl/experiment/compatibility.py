"""Refuse to mix a run with another config or other data, and show the difference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcfl.config.defaults import with_defaults
from hpcfl.config.overrides import differences
from hpcfl.config.schema import Config, roles
from hpcfl.data.names import NAMED_SETS
from hpcfl.data.store import misreading
from hpcfl.errors import InputError
from hpcfl.options import Role
from hpcfl.runs.handover import handover
from hpcfl.runs.run import Run


def require_same_run(run: Run, config: Config, extends: bool) -> None:
    """Only how often to save may change, and `rounds` may rise."""
    changed = _changes(run.config, config)
    if extends and config.rounds > run.config["rounds"]:
        del changed["rounds"]
    if changed:
        raise InputError(
            f"{run.path} holds a run with another config:\n{_listing(changed)}\n"
            "Choose another folder, or give the same options to resume it"
        )


def require_same_pretraining(run: Run, config: Config) -> None:
    if (pretrained := handover(run)) is None:
        raise InputError(f"{run.path} is {run.status}; only a finished run can be fine-tuned")
    changed = _changes(pretrained.config, config)
    free = Role.AFTER_PRETRAINING | Role.FREE_IN_FINETUNING
    if changed := {key: pair for key, pair in changed.items() if not free & roles(key)}:
        raise InputError(
            f"fine-tuning cannot change how {run.path} was pretrained:\n{_listing(changed)}\n"
            "Set only target, targets and finetune options, or start a new run"
        )
    if not config.all_targets:
        raise InputError("target.dataset: is required for fine-tuning; give it a value")


def require_same_data(
    run: Run, data: Mapping[str, str], stores: Mapping[str, Path] | None = None
) -> None:
    before = run.record["data"]
    for place, identity in data.items():
        if (
            stores
            and place in stores
            and (fault := misreading(stores[place], before.get(place, "")))
        ):
            raise InputError(
                f"{place}: version 0.1.0 misread it for {run.path} ({fault}); choose another folder"
            )
        if before.get(place) != identity:
            raise InputError(
                f"{place}: its content has changed since {run.path} was run with it; "
                "put the files back, or choose another folder"
            )


def require_one_name(place: str, first: str, second: str) -> None:
    """Given two names that have led to one store."""
    if first != second and first in NAMED_SETS and second in NAMED_SETS:
        raise InputError(
            f"{place}.root: it gives the same data for {second} as for {first}; "
            "give each set its own root, or a folder above both"
        )


def _changes(saved: Mapping[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    changed = differences(with_defaults(saved), config.settings())
    return {key: pair for key, pair in changed.items() if Role.IGNORED not in roles(key)}


def _listing(changed: Mapping[str, tuple[Any, Any]]) -> str:
    def shown(value: Any) -> str:
        return "unset" if value is None else repr(value)

    return "\n".join(f"  {k}: {shown(a)} there, {shown(b)} here" for k, (a, b) in changed.items())
