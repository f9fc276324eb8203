"""The stores of a run, which may go on from an earlier one."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hpcfl.config.assembly import Assembly
from hpcfl.data.features import Features
from hpcfl.data.notices import tell
from hpcfl.data.store import features_in, misreading, read_manifest
from hpcfl.errors import InputError
from hpcfl.files import home
from hpcfl.runs.run import Run, saved_features


@dataclass(frozen=True)
class Stores:
    paths: dict[str, Path]
    """By place. A run that only fine-tunes has no source."""
    features: Features | None
    corrected: set[str]
    """The targets that version 0.1.0 misread when it began this run."""
    current: bool = True
    """False if they are that version's, and nothing is known of their features."""


def gather_stores(assembly: Assembly, parent: Run | None, resumed: Run | None) -> Stores:
    try:
        return _prepare(assembly, parent, resumed)
    except InputError as error:
        if not resumed or "features" in resumed.record:
            raise
        # Version 0.1.0 began the run, and accepted more.
        places = [*assembly.config.all_targets, *["source"] * (parent is None)]
        paths = {k: home() / "stores" / v for k, v in resumed.record["data"].items() if k in places}
        if len(paths) < len(places) or not all(map(Path.exists, paths.values())):
            raise
        tell(
            f"warning: this run goes on with the stores of version 0.1.0. A new one stops: {error}"
        )
        return Stores(paths, None, set(), current=False)


def _prepare(assembly: Assembly, parent: Run | None, resumed: Run | None) -> Stores:
    if parent:
        features = _features_of(parent, assembly)
        paths = assembly.prepare_targets(features, parent.record["model"]["input_shape"])
    else:
        paths = assembly.prepare_stores()
        features = features_in(read_manifest(paths["source"]))
    return Stores(paths, features, _settle_misreadings(paths, resumed) if resumed else set())


def _features_of(parent: Run, assembly: Assembly) -> Features | None:
    """Version 0.1.0 did not save the source's columns, but its files may still be there."""
    if "features" in parent.record or parent.record["model"]["images"]:
        return Features.model_validate(saved) if (saved := saved_features(parent)) else None
    with contextlib.suppress(InputError):
        source, name = assembly.prepare_source(), parent.record["data"]["source"]
        if source.name == name or misreading(source, name):
            return features_in(read_manifest(source))
    return None


def _settle_misreadings(paths: dict[str, Path], run: Run) -> set[str]:
    """Pretraining goes on with the data that it began with. Targets are read rightly."""
    before: Mapping[str, str] = run.record["data"]
    corrected = set()
    for place, path in paths.items():
        if not (fault := misreading(path, before.get(place, ""))):
            continue
        if place != "source":
            corrected.add(place)
        elif (old := path.with_name(before[place])).exists():
            paths[place] = old
        else:
            continue
        tell(
            f"warning: version 0.1.0 misread {place} for this run ({fault}); "
            "for results that do not rest on that, run it in a new folder"
        )
    return corrected
