"""Text files that are named for a split, with a line of `path label` for each image."""

import posixpath
import re

from hpcfl.data.dataset import UNSPLIT, Dataset, some
from hpcfl.data.readers.conventions import take_split
from hpcfl.data.readers.images.columns import as_number
from hpcfl.data.readers.images.names import sites_named_by
from hpcfl.data.readers.images.samples import (
    Sample,
    choose_early,
    note_unlabelled,
    read_samples,
    unsplit_if_all_train,
)
from hpcfl.data.readers.pictures import SUFFIXES, pictures_in
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import Tree, plain_name
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError

ENTRY = re.compile(rf"(.+(?:{'|'.join(map(re.escape, SUFFIXES))}))[\s,;]+([^\s,;]+)", re.IGNORECASE)
_HEADER = re.compile(r"[^\W\d]\w*[\s,;]+[^\W\d]\w*")


def is_filler(line: str) -> bool:
    return not line or line.startswith("#") or line == "\x1a"


def find_lists(tree: Tree) -> list[str]:
    """Those with `image label` on one of their first lines. Under a header, they are tables."""
    lists, headed = [], True
    for name, file in tree.items():
        if name.lower().endswith(".txt") and take_split(posixpath.basename(name))[1]:
            with open_text(file) as text:
                lines = text.read(4096).strip().splitlines()
            if not lines:
                raise InputError(f"{file} is an empty list; fetch it again, or remove it")
            if any(ENTRY.fullmatch(line.strip()) for line in lines):
                lists.append(name)
                headed = headed and bool(_HEADER.fullmatch(lines[0].strip()))
    return [] if headed else lists


def read_lists(origin: str, tree: Tree, lists: list[str], reading: Reading) -> Dataset:
    """DomainNet's `DOMAIN_train.txt`, and the `mnist_m_train_labels.txt` of Ganin's MNIST-M."""
    stems = {name: posixpath.basename(name)[:-4].removesuffix("_labels") for name in lists}
    domains, sites = _owners(stems, reading)
    every = sorted(set(domains.values()) - {""})
    chosen = choose_early(every, any(sites.values()), reading) or every or [""]
    samples, seen = [], dict[str, tuple[str, str, str]]()
    for name in (name for name in domains if domains[name] in chosen):
        split, folder = take_split(stems[name])[1] or UNSPLIT, posixpath.dirname(name)
        bases = [posixpath.join(folder, stems[name]), folder, posixpath.dirname(folder), ""]
        bases += [posixpath.join(folder, own) for own in (f"{stems[name]}_images", "images")]
        with open_text(tree[name]) as text:
            lines = [(number, line.strip()) for number, line in enumerate(text, start=1)]
        for number, line in lines:
            if is_filler(line):
                continue
            place, entry = f"{tree[name]}, line {number}", ENTRY.fullmatch(line)
            if not entry:
                raise InputError(f"{place}: needs an image's path and its label, got {line[:80]!r}")
            relative = plain_name(entry[1].replace("\\", "/"))
            paths = (posixpath.normpath(posixpath.join(base, relative)) for base in bases)
            if (path := next((path for path in paths if path in tree), None)) is None:
                raise InputError(f"{place}: there is no {entry[1]} in {origin}; put it there")
            if (earlier := seen.setdefault(path, (split, entry[2], place)))[0] != split:
                raise InputError(
                    f"{place}: {entry[1]} is in the {earlier[0]} split too ({earlier[2]}); "
                    "list it once, or remove one of the lists"
                )
            if earlier[1] != entry[2]:
                raise InputError(
                    f"{place}: {entry[1]} has the label {earlier[1]} too ({earlier[2]}); "
                    "list it once"
                )
            label = as_number(entry[2], place, reading) if reading.needs_numbers else entry[2]
            samples.append(Sample(path, split, label, domains[name], site=sites.get(name, "")))
    if len(chosen) >= len(every) and (left := [p for p in pictures_in(tree) if p not in seen]):
        note_unlabelled(left, reading)
        samples = unsplit_if_all_train(samples)
    return read_samples(origin, tree, samples, reading, every)


def _owners(stems: dict[str, str], reading: Reading) -> tuple[dict[str, str], dict[str, str]]:
    """The domain of each list that is to be read, and the lists' clients."""
    domains = {name: take_split(stem)[0].removesuffix("_kfold") for name, stem in stems.items()}
    paths = {name: posixpath.join(posixpath.dirname(name), f"{stems[name]}.txt") for name in stems}
    by_path = sites_named_by(paths.values())
    sites = {name: by_path[path] for name, path in paths.items()}
    if len(set(domains.values())) == 1:
        is_chosen = reading.chooses_domains and not any(sites.values())
        return (domains if is_chosen else dict.fromkeys(stems, "")), sites
    # A list that is named for no domain is a common test set, or else pools the others.
    named = {take_split(stems[name])[1] for name in stems if domains[name]}
    nameless = {name: take_split(stems[name])[1] for name in stems if not domains[name]}
    if nameless and named.isdisjoint(nameless.values()) and "train" in named:
        reading.corrections.append(f"{some(list(nameless), 3)} was not read")
        return dict.fromkeys(stems, ""), sites
    if nameless:
        reading.note(f"passed over, as named for no domain: {some(list(nameless), 3)}")
    return {name: domain for name, domain in domains.items() if domain}, {}
