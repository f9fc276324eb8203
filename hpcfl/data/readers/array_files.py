"""Features, labels and owners in a file each, such as `a/X_train.txt` and `a/y_train.txt`."""

import posixpath
from collections.abc import Callable
from dataclasses import replace

from hpcfl.data.dataset import Dataset, some
from hpcfl.data.readers import layouts
from hpcfl.data.readers.arrays import read_npy_files
from hpcfl.data.readers.candidates import PLAINLY_DATA, named_for_splits
from hpcfl.data.readers.conventions import (
    ARRAYS,
    ROLES,
    TABLES,
    split_of,
    suffix_of,
    take_split,
    without_suffix,
)
from hpcfl.data.readers.joining import Piece, join
from hpcfl.data.readers.tree import File, Tree
from hpcfl.data.reading import Reading
from hpcfl.data.words import key
from hpcfl.errors import InputError

Groups = dict[str, dict[str, str]]
"""Sets of files, each as `{role: name}`, under a path without the role, such as `a/train.array`."""

_OWNERS = ("subject", "subjects", "owner", "owners", "users", "client_ids", "groups")
_ROLE_OF = {word: role for role, words in ROLES.items() for word in words}
_ROLE_OF |= dict.fromkeys(_OWNERS, "client")


def read_npy_tree(origin: str, tree: Tree, reading: Reading) -> Dataset:
    names = [name for name in tree if name.lower().endswith(".npy")]
    groups = _groups(names, reading)

    def read(files: dict[str, File], reading: Reading) -> Dataset:
        named = {"y": reading.options.label, "client": reading.options.client}
        arrays = {f"{named.get(role) or role}.npy": file for role, file in files.items()}
        return read_npy_files(without_suffix(files["x"].name), arrays, reading)

    if len(set(layouts.sites_of(layouts.splits_of(groups)).values())) > 1:
        return _join(origin, tree, groups, read, reading)
    paths = layouts.below_top(names)
    folders = {posixpath.dirname(name) for own in groups.values() for name in own.values()}
    kept = {name for name in names if "/" not in paths[name] and split_of(paths[name])}
    kept |= {name for name in names if posixpath.dirname(name) in folders}
    if groups and (others := sorted(set(names) - kept)):
        reading.note(f"passed over, as no part of the data: {some(others, 3)}")
        paths = layouts.below_top(names := sorted(kept))
    return read_npy_files(origin, {paths[name]: tree[name] for name in names}, reading)


def tables_apart(tree: Tree, reading: Reading) -> Groups:
    """None if another file has labels of its own: `labels.txt` may just name the classes."""
    if not (groups := _groups([name for name in tree if suffix_of(name) in TABLES], reading)):
        return {}
    from hpcfl.data.readers.tables import column_names

    labels = {own.get("y") for own in groups.values()}
    for name in (name for name in tree if suffix_of(name) in PLAINLY_DATA and name not in labels):
        stem = key(take_split(posixpath.basename(without_suffix(name)))[0])
        if suffix_of(name) in ARRAYS or (
            suffix_of(name) in TABLES and stem != "x" and column_names(tree[name], reading)
        ):
            return {}
    roles = ("x", "y", "client", "domain")
    return {path: {r: own[r] for r in roles if r in own} for path, own in groups.items()}


def read_tables_apart(origin: str, tree: Tree, groups: Groups, reading: Reading) -> Dataset:
    from hpcfl.data.readers.tables import read_files_apart

    return _join(origin, tree, groups, read_files_apart, reading)


def _groups(names: list[str], reading: Reading) -> Groups:
    """If a set has no other name than its split, the sets that have one are something else."""
    given = {"y": reading.options.label, "client": reading.options.client}
    role_of = _ROLE_OF | {key(name): role for role, name in given.items() if name is not None}
    groups: Groups = {}
    for name, path in layouts.below_top(names).items() if names else ():
        folder, stem = posixpath.split(without_suffix(path))
        rest, split = take_split(stem)
        words = key(rest).split("_")
        roles = [(role_of.get(key(rest)), list[str]())]
        for role in ("y", "x"):
            roles += [(role, words[:-1])] if role_of.get(words[-1]) == role else []
            roles += [(role, words[1:])] if role_of.get(words[0]) == role else []
        role, others = next(((r, o) for r, o in roles if r), (rest, []))
        whole = posixpath.join(folder, "_".join(filter(None, [*others, split]))) + ".array"
        groups.setdefault(whole, {}).setdefault(role, name)
    whole_sets = {path: files for path, files in groups.items() if "x" in files}
    if not any("y" in files for files in whole_sets.values()):
        return {}
    whole_sets = {path: whole_sets[path] for path in named_for_splits(list(whole_sets))}
    nameless = {p: f for p, f in whole_sets.items() if not _without_splits(p) and "y" in f}
    training = any(split_of(path) in (None, "train") for path in nameless)
    return nameless if training else whole_sets


def _without_splits(path: str) -> str:
    return "".join(take_split(step)[0] for step in path.removesuffix(".array").split("/"))


def _join(
    origin: str,
    tree: Tree,
    groups: Groups,
    read: Callable[[dict[str, File], Reading], Dataset],
    reading: Reading,
) -> Dataset:
    splits = layouts.splits_of(groups)
    sites, used = layouts.sites_of(splits), {n for own in groups.values() for n in own.values()}
    for own in groups.values():
        if "y" not in own:
            raise InputError(f"{tree[own['x']]} has no file of labels; add it, or move this away")
    example = groups[min(groups, key=lambda path: splits[path] != "train")]
    named = ", ".join(f"{role} from {posixpath.basename(name)}" for role, name in example.items())
    reading.note(f"each array has its own file, such as {named}")
    if passed := [name for name in tree if name not in used]:
        reading.note(f"passed over, as no part of the data: {some(passed, 3)}")
    reading = replace(reading, several=len(groups) > 1)
    pieces = (
        Piece(read({k: tree[name] for k, name in own.items()}, reading), splits[path], sites[path])
        for path, own in groups.items()
    )
    return join(origin, pieces, reading)
