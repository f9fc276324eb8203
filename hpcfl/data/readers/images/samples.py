"""Image files whose labels are settled, and the data set that they make."""

import json
from dataclasses import dataclass, replace

import numpy as np

from hpcfl.data.dataset import SITE, UNSPLIT, Arrays, Dataset, some
from hpcfl.data.options import listed
from hpcfl.data.readers.pictures import read_pictures
from hpcfl.data.readers.tree import Tree
from hpcfl.data.reading import Reading, find_name
from hpcfl.errors import InputError

FOLDER = "folder"
"""As `source.label`, it says that the folders are the classes."""


@dataclass(frozen=True, slots=True)
class Sample:
    path: str
    """In the tree."""
    split: str
    label: str | float
    domain: str = ""
    client: str = ""
    site: str = ""
    """The client that its folder is named for."""


def wants_owners(reading: Reading) -> bool:
    return (reading.by_client or reading.chooses_domains) and reading.options.client_rows is None


def unsplit_if_all_train(samples: list[Sample]) -> list[Sample]:
    """So that a test share is held out, where the test images have no labels."""
    if all(sample.split == "train" for sample in samples):
        return [replace(sample, split=UNSPLIT) for sample in samples]
    return samples


def note_unlabelled(paths: list[str], reading: Reading) -> None:
    if paths:
        reading.note(f"{len(paths):,} image(s) have no label, and are skipped: {some(paths, 3)}")


def choose_early(domains: list[str], has_clients: bool, reading: Reading) -> list[str] | None:
    """The domains to decode. None where clients may be meant, or rows must keep their numbers."""
    asked = [*listed(reading.options.domain), *listed(reading.leave_out)]
    if not domains or (asked and reading.options.client_rows is not None):
        return None
    if has_clients and not all(find_name(name, domains) for name in asked):
        return None
    return reading.choose(domains)


def read_samples(
    origin: str,
    tree: Tree,
    samples: list[Sample],
    reading: Reading,
    domains: list[str] | None = None,
) -> Dataset:
    """`domains` lists them all, where `samples` are of the chosen ones only."""
    if isinstance(reading.options.label, list) and "label" not in reading.used:
        raise InputError(
            f"{reading.place}.label: no table of {origin} has these columns; remove it"
        )
    domains = domains or sorted({sample.domain for sample in samples} - {""})
    chosen = choose_early(domains, any(s.client or s.site for s in samples), reading)
    splits: dict[str, list[Sample]] = {}
    for sample in samples:
        if chosen is None or sample.domain in chosen:
            splits.setdefault(sample.split, []).append(sample)
    xs = read_pictures({k: [tree[sample.path] for sample in v] for k, v in splits.items()}, reading)
    has_sites = any(sample.site for sample in samples)
    arrays: dict[str, Arrays] = {}
    classes = list(map(str, given)) if isinstance(given := reading.options.label, list) else []
    for split, members in splits.items():
        arrays[split] = {"x": xs[split], "y": np.array([sample.label for sample in members])}
        if classes:
            arrays[split]["y"] = _ticked([str(sample.label) for sample in members], len(classes))
        if domains:
            arrays[split]["domain"] = np.array([sample.domain for sample in members])
        if members[0].client:
            arrays[split]["client"] = np.array([sample.client for sample in members])
        if has_sites:
            arrays[split][SITE] = np.array([sample.site for sample in members])
    return Dataset(origin, arrays, images=True, domains=domains if chosen else [], classes=classes)


def _ticked(labels: list[str], classes: int) -> np.ndarray:
    """[samples, classes], from lists of the classes' places such as `[0, 2]`."""
    y = np.zeros((len(labels), classes), np.uint8)
    for row, label in enumerate(labels):
        y[row, json.loads(label)] = 1
    return y
