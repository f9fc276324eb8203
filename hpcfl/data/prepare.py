"""Turn a data set into a store, once.

A store is named for its input and options, as in version 0.1.0. It has a second name where that
is not enough: where that version misread the input, and where a target's columns follow the
source's. Which name applies is known only once the input has been read.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from hpcfl.data.build import Builder
from hpcfl.data.digests import Snapshot, value_digest
from hpcfl.data.drafts import drafting, publish, turn
from hpcfl.data.features import Features
from hpcfl.data.notices import tell
from hpcfl.data.options import DataOptions
from hpcfl.data.partitions import PartitionOptions
from hpcfl.data.readers import Reader, find_reader
from hpcfl.data.readers.conventions import ROLES
from hpcfl.data.reading import Labels, Reading
from hpcfl.data.store import FORMAT, read_manifest, write_manifest
from hpcfl.data.text.corpus import Corpus
from hpcfl.data.text.tokeniser import Tokenising
from hpcfl.data.words import key
from hpcfl.errors import InputError
from hpcfl.files import home

_PATHS = {"dataset", "root", "photos"}
"""The content of these files names a store, and their place does not."""


def prepare(
    data: DataOptions,
    partition: PartitionOptions | None,
    categorical: bool,
    place: str,
    size: int | None = None,
    standardise: bool | Literal["client"] = False,
    source: Features | None = None,
    labels: Labels | None = None,
    text: Tokenising | None = None,
) -> Path:
    """The folder of the store for these options, built if it is not there yet, and verified.

    A target has no partition, and its features are made as those of the `source`. `categorical`
    says whether `y` holds classes or values, and `labels` what else. Image files of mixed sizes,
    or larger than `size`, are stored at that size. With `text`, the samples are tokenised.
    """
    left_out = partition.leave_out if partition else None
    by_client = partition is not None and partition.scheme in ("given", "domains")
    labels = labels or Labels()
    corpus = Corpus(text, source.tokeniser if source else None) if text else None
    reading = Reading(
        data, place, categorical, size, left_out, by_client, standardise, source, labels, corpus
    )
    if isinstance(data.label, list) and labels.kind != "sets":
        raise InputError(
            f'{place}.label: a list is for task.name = "multi-label"; set that, or name one column'
        )
    if isinstance(data.label, list) and len(set(map(key, data.label))) < len(data.label):
        raise InputError(f"{place}.label: names a column twice; list each once")
    reader = find_reader(reading)
    inputs, options = Snapshot(reader.files), data.model_dump(exclude=_PATHS, exclude_defaults=True)
    if isinstance(data.client_rows, str):
        options["client_rows"] = Snapshot({"": data.client_rows}).digest()
    recipe = {
        "format": FORMAT,
        "content": value_digest([reader.name, inputs.digest()]),
        "data": options,
        "size": size if reader.resizes else None,
        "partition": partition.in_effect() if partition else None,
        "categorical": categorical,
    } | ({"standardise": standardise} if standardise else {})
    recipe |= labels.identity() | ({"text": text.identity()} if text else {})
    follows = source and source.model_dump(exclude={"clients"})
    first, second = (
        home() / "stores" / value_digest(value)[:24]
        for value in (recipe, recipe | {"reading": 2, "source": follows})
    )

    def build() -> Path:
        with drafting(first) as draft:
            manifest = recipe | Builder(reader.read(), reading).build(draft, partition)
            manifest["used"] = sorted(reading.used - _PATHS)
            if inputs.has_changed():
                raise InputError(
                    f"{data.dataset} changed while it was being read; "
                    "run the command again once it is complete"
                )
            return _keep(draft, manifest, first, second, reading)

    if not (path := _find(first, second, reader, reading)):
        with turn(first, place):
            path = _find(first, second, reader, reading) or build()
    manifest = read_manifest(path)
    for note in manifest["notes"]:
        tell(f"{place}: {note}")
    for name in reading.unused(manifest.get("used", options)):
        tell(f"warning: {place}.{name} has no effect on {data.dataset}")
    return path


def _find(first: Path, second: Path, reader: Reader, reading: Reading) -> Path | None:
    if second.exists() or not first.exists():
        return second if second.exists() else None
    manifest, source = read_manifest(first), reading.source
    if source and not source.change_nothing:
        return None
    if "used" in manifest:
        return first if source is None or _needs_no_change(manifest, source, reading) else None
    # Version 0.1.0 built it. Unless that leaves no doubt, the input is read once more.
    fractions = any(isinstance(label, float) for label in manifest["classes"] or ())
    turned = reading.options.rotations and any(map(_has_pixels, manifest["shapes"].items()))
    if not (fractions or turned or set(reading.unused()) - _PATHS or reader.revised()):
        return first
    if os.access(first, os.W_OK) and os.access(first.parent, os.W_OK):
        return None
    tell(
        f"warning: {reading.place}: version 0.1.0 built {first}, and misread some files; "
        "it cannot be checked, as it is read-only"
    )
    return first


def _has_pixels(array: tuple[str, list[int]]) -> bool:
    return array[0] != "x" and len(array[1]) > 1


def _needs_no_change(target: Mapping[str, Any], source: Features, reading: Reading) -> bool:
    own = [key(column["name"]) for column in (target["features"] or {}).get("columns") or ()]
    same = not target["columns"] or own == [key(column.name) for column in source.columns or ()]
    label = (target["features"] or {}).get("label")
    found = not label or reading.options.label or key(label) in (*ROLES["y"], key(source.label))
    return bool(target["verbatim"] and same and found)


def _keep(
    draft: Path, manifest: dict[str, Any], first: Path, second: Path, reading: Reading
) -> Path:
    """Give a draft its name. If version 0.1.0 built the same, that store gains the new facts."""
    corrections = list(dict.fromkeys(reading.corrections))
    if reading.source and not reading.source.change_nothing:
        write_manifest(draft, manifest)
        publish(draft, second)
        return second
    if reading.source and not manifest["verbatim"]:
        corrections.append("the target's columns were matched by their order, not their names")
    before = read_manifest(first) if first.exists() and not corrections else manifest
    if any(before[part] != manifest[part] for part in ("splits", "classes")):
        corrections.append("it read the data in another way")
    if corrections:
        write_manifest(draft, manifest | {"replaces": {first.name: "; ".join(corrections)}})
        publish(draft, second)
        return second
    write_manifest(draft if "used" in before else first, manifest)
    publish(draft, first)
    return first
