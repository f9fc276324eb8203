"""Image files, labelled by the folders that hold them or by list files."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from hpcfl.data.dataset import UNSPLIT, Arrays, Dataset, some
from hpcfl.data.readers.conventions import take_split
from hpcfl.data.readers.pictures import SUFFIXES, read_pictures
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, Tree, plain_name
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError

_ENTRY = re.compile(
    rf"(.+(?:{'|'.join(map(re.escape, SUFFIXES))}))[\s,;]+([^\s,;]+)", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class _Sample:
    file: File
    split: str
    label: str
    domain: str


def pictures_in(tree: Tree) -> list[str]:
    return [name for name in tree if name.lower().endswith(SUFFIXES)]


def read_images(origin: str, tree: Tree, reading: Reading) -> Dataset:
    return read_folders(origin, tree, reading)


def read_folders(origin: str, tree: Tree, reading: Reading) -> Dataset:
    """`CLASS/`, below an optional `DOMAIN/` and an optional split, in either order."""
    paths = {name: name.split("/")[:-1] for name in pictures_in(tree)}
    depth = Counter(map(len, paths.values())).most_common(1)[0][0]
    if not depth:
        raise InputError(f"{origin} has images but no classes; put them in a folder for each class")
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
            "class; arrange the images as [DOMAIN/][train or test/]CLASS/FILE"
        )
    # Folders such as photo_train and sketch_train name a domain as well as a split.
    named = [] if at is None else [split for split in meanings[at].values() if split]
    samples, joint = [], len(named) > len(set(named)) and not domains
    for name, steps in placed.items():
        if split := UNSPLIT if at is None else meanings[at][steps[at]]:
            domain = steps[domains[0]] if domains else ""
            if joint and at is not None:
                domain = take_split(steps[at])[0] or steps[at]
            samples.append(_Sample(tree[name], split, steps[-1], domain))
    used = {sample.file.name for sample in samples}
    if others := [name for name, file in tree.items() if file.name not in used]:
        reading.notes.append(f"passed over, as no images of a class: {some(others, 3)}")
    _note_domains(origin, samples, reading)
    return _read(origin, samples, reading)


def _note_domains(origin: str, samples: list[_Sample], reading: Reading) -> None:
    """Classes with folders inside them look just like domains with classes inside them."""
    pairs = {(sample.domain, sample.label) for sample in samples}
    domains, classes = (sorted(set(names)) for names in zip(*pairs, strict=True))
    if len(domains) < 2:
        return
    remedy = f"if the classes are {some(domains, 3)}, move the images up into those folders"
    if len(classes) == 1:
        raise InputError(f"{origin}: every image is in a folder called {classes[0]}; {remedy}")
    note = f"the folders are read as DOMAIN/CLASS: {len(domains)} domains, {len(classes)} classes"
    if len(pairs) == len(classes):
        note += f". No class is in two domains; {remedy}"
    reading.notes.append(note)


def _are_splits(folders: set[str]) -> bool:
    return len(folders) > 1 and all(take_split(folder)[1] for folder in folders)


def find_lists(tree: Tree) -> list[str]:
    """Text files that are named for a split, and have `image label` on one of their first lines."""
    lists = []
    for name, file in tree.items():
        if name.lower().endswith(".txt") and take_split(posixpath.basename(name))[1]:
            with open_text(file) as text:
                head = text.read(4096)
            if not head.strip():
                raise InputError(f"{file} is an empty list; fetch it again, or remove it")
            if any(_ENTRY.fullmatch(line.strip()) for line in head.splitlines()):
                lists.append(name)
    return lists


def read_lists(origin: str, tree: Tree, lists: list[str], reading: Reading) -> Dataset:
    """DomainNet's `DOMAIN_train.txt`, and the `mnist_m_train_labels.txt` of Ganin's MNIST-M."""
    stems = {name: posixpath.basename(name)[:-4].removesuffix("_labels") for name in lists}
    domains = {name: take_split(stem)[0].removesuffix("_kfold") for name, stem in stems.items()}
    if len(set(domains.values())) == 1 and not reading.chooses_domains:
        domains = dict.fromkeys(lists, "")
    every = sorted(set(domains.values()) - {""})
    chosen = reading.choose(every) if every else [""]
    samples, seen = [], dict[str, tuple[str, str]]()
    for name in (name for name in lists if domains[name] in chosen):
        split, folder = take_split(stems[name])[1] or UNSPLIT, posixpath.dirname(name)
        bases = [posixpath.join(folder, stems[name]), folder, posixpath.dirname(folder), ""]
        with open_text(tree[name]) as text:
            lines = [(number, line.strip()) for number, line in enumerate(text, start=1)]
        for number, line in lines:
            if not line or line.startswith("#") or line == "\x1a":
                continue
            place, entry = f"{tree[name]}, line {number}", _ENTRY.fullmatch(line)
            if not entry:
                raise InputError(f"{place}: needs an image's path and its label, got {line[:80]!r}")
            relative = plain_name(entry[1].replace("\\", "/"))
            paths = (posixpath.normpath(posixpath.join(base, relative)) for base in bases)
            if (path := next((path for path in paths if path in tree), None)) is None:
                raise InputError(f"{place}: there is no {entry[1]} in {origin}; put it there")
            if (earlier := seen.setdefault(path, (split, place)))[0] != split:
                raise InputError(
                    f"{place}: {entry[1]} is in the {earlier[0]} split too ({earlier[1]}); "
                    "list it once, or remove one of the lists"
                )
            samples.append(_Sample(tree[path], split, entry[2], domains[name]))
    return _read(origin, samples, reading, every)


def _read(
    origin: str, samples: list[_Sample], reading: Reading, domains: list[str] | None = None
) -> Dataset:
    """Images of domains that were not asked for are never decoded."""
    domains = domains or sorted({sample.domain for sample in samples} - {""})
    chosen = set(reading.choose(domains)) if domains else {""}
    splits: dict[str, list[_Sample]] = {}
    for sample in samples:
        if sample.domain in chosen:
            splits.setdefault(sample.split, []).append(sample)
    xs = read_pictures({k: [sample.file for sample in v] for k, v in splits.items()}, reading)
    arrays: dict[str, Arrays] = {}
    for split, members in splits.items():
        arrays[split] = {"x": xs[split], "y": np.array([sample.label for sample in members])}
        if domains:
            arrays[split]["domain"] = np.array([sample.domain for sample in members])
    return Dataset(origin, arrays, images=True, domains=domains)
