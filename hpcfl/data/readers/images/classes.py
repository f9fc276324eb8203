"""Images in a folder for each class."""

import posixpath
from collections import Counter

from hpcfl.data.dataset import UNSPLIT, some
from hpcfl.data.readers.conventions import take_split
from hpcfl.data.readers.images.names import (
    bare_split,
    folder_splits,
    is_client,
    is_part,
    is_plain,
    is_shared,
    steps_of,
    top_of,
)
from hpcfl.data.readers.images.samples import FOLDER, Sample
from hpcfl.data.readers.tree import Tree
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError


def by_class_folders(origin: str, tree: Tree, pictures: list[str]) -> list[Sample]:
    """`CLASS/`, below an optional `DOMAIN/` and an optional split, in either order.

    Version 0.1.0 read all image folders in this way, and its stores are told apart by it.
    """
    paths = {name: name.split("/")[:-1] for name in pictures}
    depth = Counter(map(len, paths.values())).most_common(1)[0][0]
    if not depth:
        raise InputError(
            f"{origin} has images but no classes; put them in a folder for each class, "
            "or add a table of their names and labels"
        )
    placed = {name: steps for name, steps in paths.items() if len(steps) == depth}
    top = len(posixpath.commonpath(["/".join(s[:-1]) for s in placed.values()]).split("/"))
    top = top if depth > 1 and len({steps[0] for steps in placed.values()}) == 1 else 0
    for name, steps in paths.items():
        if len(steps) != depth and len(steps) > top:
            raise InputError(
                f"{tree[name]} is {len(steps)} folder(s) deep, and most images {depth}, such as "
                f"{next(iter(placed))}; move it into its class's folder, or remove it"
            )
    levels = [{steps[level] for steps in placed.values()} for level in range(depth - 1)]
    meanings = [{folder: take_split(folder)[1] for folder in level} for level in levels]
    varied = [k for k, level in enumerate(levels) if len(level) > 1]
    at = next((k for k in varied if len(set(meanings[k].values()) - {None}) > 1), None)
    domains = [k for k in varied if k != at]
    if len(domains) > 1 or (at is None and _are_splits({s[-1] for s in placed.values()})):
        raise InputError(
            f"{origin}: the folders of {next(iter(placed))} cannot be read as split, domain and "
            "class; arrange the images as [DOMAIN/][train or test/]CLASS/FILE, "
            "or add a table of their names and labels"
        )
    # Folders such as photo_train and sketch_train name a domain as well as a split.
    named = [] if at is None else [split for split in meanings[at].values() if split]
    samples, joint = [], len(named) > len(set(named)) and not domains
    for name, steps in placed.items():
        if split := UNSPLIT if at is None else meanings[at][steps[at]]:
            domain = steps[domains[0]] if domains else ""
            if joint and at is not None:
                domain = take_split(steps[at])[0] or steps[at]
            samples.append(Sample(name, split, steps[-1], domain))
    return samples


def _are_splits(folders: set[str]) -> bool:
    return len(folders) > 1 and all(take_split(folder)[1] for folder in folders)


def by_site_folders(pictures: list[str]) -> list[Sample] | None:
    """Class folders for each client, and test or validation images that belong to none."""
    folders = {posixpath.dirname(name) for name in pictures}
    top = top_of(folder for folder in folders if "/" in folder)
    places: dict[str, tuple[str | None, str]] = {}
    for folder in folders:
        if not (steps := steps_of(folder)[top:]):
            continue
        splits = {bare_split(step) for step in steps[:-1]} - {None}
        sites = [step for step in steps[:-1] if not is_shared(step)]
        if len(steps) < 2 or len(splits) > 1 or len(sites) > 1:
            return None
        if any(take_split(site)[1] for site in sites):
            return None
        places[folder] = next(iter(splits), None), "".join(sites)
    common = {split for split, site in places.values() if not site}
    splits = {split for split, _ in places.values()}
    # Beside a `train` folder, one that is named for no split could hold anything.
    if "train" in common or not common - {None} or len(splits & {None, "train"}) != 1:
        return None
    if None in common and any(site for _, site in places.values()):
        return None
    samples = []
    for name in pictures:
        if (folder := posixpath.dirname(name)) in places:
            split, site = places[folder]
            samples.append(Sample(name, split or "train", steps_of(folder)[-1], site=site))
    return samples


def unlabelled(pictures: list[str]) -> list[str]:
    """Those in folders such as `test` and `pred` that have no class folders, where `train` has."""
    splits, innermost = folder_splits(pictures), dict[str | None, set[str]]()
    for folder, split in splits.items():
        innermost.setdefault(split, set()).add(posixpath.basename(folder))
    classes, tests = innermost.get("train", set()), innermost.get("test", set())
    if all(map(is_plain, classes)):
        return []
    depth = min(len(steps_of(folder)) for folder, split in splits.items() if split == "train")
    top = top_of(folder for folder, split in splits.items() if split)
    skipped = {
        folder
        for folder, split in splits.items()
        if split is None
        and min(top, depth - 2) < len(steps_of(folder)) < depth
        and posixpath.basename(folder) not in classes
    }
    if not classes & tests and all(is_plain(f) or take_split(f)[1] == "test" for f in tests):
        skipped |= {folder for folder, split in splits.items() if split == "test"}
    return [name for name in pictures if posixpath.dirname(name) in skipped]


def check_classes(origin: str, samples: list[Sample], certain: bool, reading: Reading) -> None:
    """Other things that images are sorted by look just like classes, unless the user is certain."""
    pairs = {(sample.domain, str(sample.label)) for sample in samples}
    domains, classes = (sorted(set(names)) for names in zip(*pairs, strict=True))
    remedy = f"if the classes are {some(domains, 3)}, move the images up into those folders"
    if (
        not certain
        and len(classes) > 1
        and all(is_part(name) or is_plain(name) for name in classes)
    ):
        _check_parts(origin, samples, classes, reading)
    if not certain and all(map(is_client, classes)):
        reading.note(
            f"the folders {some(classes, 3)} are taken for the classes; if they are clients, "
            "give each a folder for each class, or a table of labels"
        )
    if len(domains) < 2:
        return
    if len(classes) == 1:
        raise InputError(f"{origin}: every image is in a folder called {classes[0]}; {remedy}")
    note = f"the folders are read as DOMAIN/CLASS: {len(domains)} domains, {len(classes)} classes"
    if len(pairs) == len(classes):
        note += f". No class is in two domains; {remedy}"
    reading.note(note)


def _check_parts(origin: str, samples: list[Sample], classes: list[str], reading: Reading) -> None:
    """Machine parts can be classes too, and then each has test images."""
    doubt = f"the folders {some(classes, 3)} look like parts of a download"
    if len({sample.label for sample in samples if sample.split in ("validation", "test")}) < len(
        classes
    ):
        raise InputError(
            f"{origin}: {doubt}, and no table names their images; add one with the images' names "
            f'and labels, or set {reading.place}.label = "{FOLDER}" if they are the classes'
        )
    reading.note(f"{doubt}, but count as classes, since each has training and test images")
