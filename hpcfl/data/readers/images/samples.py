"""Image files whose labels are settled, and the data set that they make."""

from dataclasses import dataclass, replace

import numpy as np

from hpcfl.data.dataset import SITE, UNSPLIT, Arrays, Dataset, some
from hpcfl.data.readers.pictures import read_pictures
from hpcfl.data.readers.tree import Tree
from hpcfl.data.reading import Reading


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


def unsplit_if_all_train(samples: list[Sample]) -> list[Sample]:
    """So that a test share is held out, where the test images have no labels."""
    if all(sample.split == "train" for sample in samples):
        return [replace(sample, split=UNSPLIT) for sample in samples]
    return samples


def note_unlabelled(paths: list[str], reading: Reading) -> None:
    if paths:
        reading.note(f"{len(paths):,} image(s) have no label, and are skipped: {some(paths, 3)}")


def read_samples(
    origin: str,
    tree: Tree,
    samples: list[Sample],
    reading: Reading,
    domains: list[str] | None = None,
) -> Dataset:
    """Images of domains that were not asked for are never decoded."""
    domains = domains or sorted({sample.domain for sample in samples} - {""})
    chosen = set(reading.choose(domains)) if domains else {""}
    splits: dict[str, list[Sample]] = {}
    for sample in samples:
        if sample.domain in chosen:
            splits.setdefault(sample.split, []).append(sample)
    xs = read_pictures({k: [tree[sample.path] for sample in v] for k, v in splits.items()}, reading)
    has_sites = any(sample.site for sample in samples)
    arrays: dict[str, Arrays] = {}
    for split, members in splits.items():
        arrays[split] = {"x": xs[split], "y": np.array([sample.label for sample in members])}
        if domains:
            arrays[split]["domain"] = np.array([sample.domain for sample in members])
        if members[0].client:
            arrays[split]["client"] = np.array([sample.client for sample in members])
        if has_sites:
            arrays[split][SITE] = np.array([sample.site for sample in members])
    return Dataset(origin, arrays, images=True, domains=domains)
