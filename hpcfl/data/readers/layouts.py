"""Which files of a folder are the data, and what their names say of splits and clients."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterable

from hpcfl.data.dataset import UNSPLIT, some
from hpcfl.data.readers.conventions import (
    ARRAYS,
    ROLES,
    TABLES,
    split_of,
    suffix_of,
    take_split,
    without_suffix,
)
from hpcfl.data.readers.tree import File, Tree
from hpcfl.data.reading import Reading
from hpcfl.data.words import key
from hpcfl.errors import InputError

PLAINLY_DATA = (*ARRAYS, ".json", ".csv", ".tsv", ".tab")
"""Files with the other suffixes of tables are as often notes, code books or copies."""
_PROSE = re.compile(r"readme|licen[cs]e|copying|citation|changelog|requirements", re.IGNORECASE)
_SHARD = re.compile(r"[-_]?\d{5}-of-\d{5}.*")
_OWNERS = ("subject", "subjects", "owner", "owners", "users", "client_ids", "groups")
_ROLE_OF = {word: role for role, words in ROLES.items() for word in words}
_ROLE_OF |= dict.fromkeys(_OWNERS, "client")


def data_files(origin: str, tree: Tree, reading: Reading) -> list[str]:
    """Files of one kind. Tables of any format are one kind."""
    every = [
        name
        for name in tree
        if suffix_of(name) in (*PLAINLY_DATA, *TABLES)
        and (suffix_of(name) in PLAINLY_DATA or not _PROSE.match(posixpath.basename(name)))
    ]
    likely = [name for name in every if suffix_of(name) != ".json" or _is_leaf(tree[name])]
    files = (
        [name for name in likely if suffix_of(name) in PLAINLY_DATA]
        or [name for name in likely if suffix_of(name) != ".txt"]
        or likely
        or every
    )
    if not files:
        raise InputError(
            f"{origin} holds no images, tables or arrays, only {some(list(tree), 5) or 'nothing'}; "
            "check the path"
        )
    files = _named_for_splits(files)
    if suffix_of(files[0]) in TABLES:
        others = [name for name in every if suffix_of(name) in set(TABLES) - set(PLAINLY_DATA)]
        files = _with_tables_alike(files, others, tree, reading)
    if passed := sorted(set(every) - set(files)):
        reading.note(f"passed over, as no part of the data: {some(passed, 3)}")
    kinds = sorted({suffix_of(name) for name in files})
    if len(kinds) > 1 and not set(kinds) <= set(TABLES):
        raise InputError(
            f"{origin} holds {' and '.join(kinds)} files; name one file, or keep one kind"
        )
    return files


def _is_leaf(file: File) -> bool:
    with file.open() as stream:
        head = stream.read(1 << 16).replace(b"\0", b"")
    return bool(re.search(rb'"(users|user_data|num_samples|hierarchies)"', head))


def _named_for_splits(files: list[str]) -> list[str]:
    """Where some are named for training, those that are named for no split are something else."""
    splits = {name: split_of(path) for name, path in below_top(files).items()}
    return [name for name in files if splits[name]] if "train" in splits.values() else files


def _with_tables_alike(
    files: list[str], others: list[str], tree: Tree, reading: Reading
) -> list[str]:
    """One hospital sends a CSV file and the next a workbook, with the same columns."""
    stems = set(map(without_suffix, files))
    if not (others := [name for name in others if without_suffix(name) not in stems]):
        return files
    from hpcfl.data.readers.tables import column_names

    wanted = column_names(tree[files[0]], reading)
    alike = [name for name in others if wanted and column_names(tree[name], reading) == wanted]
    joined = _named_for_splits(sorted([*files, *alike]))
    if joined != files:
        reading.corrections.append(f"{some(sorted(set(joined) - set(files)), 3)} was not read")
    return joined


def below_top(names: list[str]) -> dict[str, str]:
    """Each path from the folder that holds them all."""
    top = len(os.path.commonpath([posixpath.dirname(name) for name in names]))
    return {name: name[top:].lstrip("/") for name in names}


def splits_of(paths: Iterable[str]) -> dict[str, str]:
    """Beside a test file, files that are named for no split are for training."""
    named = {path: split_of(path) for path in paths}
    return {k: v or ("train" if any(named.values()) else UNSPLIT) for k, v in named.items()}


def sites_of(splits: dict[str, str]) -> dict[str, str]:
    """The client that each file is named for: by its folder where those differ, or by itself."""
    steps = {}
    for path in splits:
        *folders, stem = _SHARD.sub("", without_suffix(path)).split("/")
        steps[path] = [*filter(None, (take_split(f)[0] for f in folders)), take_split(stem)[0]]
    training = [steps[path][:-1] for path in splits if splits[path] in (UNSPLIT, "train")]
    levels = (len(set(level)) == 1 for level in zip(*training, strict=False))
    top = sum(itertools.takewhile(bool, levels))
    return {path: own[min(top, len(own) - 1)] for path, own in steps.items()}


def array_groups(names: list[str]) -> dict[str, dict[str, str]]:
    """Sets of files with an array each, such as `a/X_train.txt` and `a/y_train.txt`.

    Each set is `{role: name}` under a path without the role, here `a/train.txt`. If a set has no
    other name than its split, the sets that have one are something else.
    """
    groups: dict[str, dict[str, str]] = {}
    for name, path in below_top(names).items() if names else ():
        folder, stem = posixpath.split(without_suffix(path))
        rest, split = take_split(stem)
        words = key(rest).split("_")
        roles = [(_ROLE_OF.get(key(rest)), list[str]())]
        for role in ("y", "x"):
            roles += [(role, words[:-1])] if _ROLE_OF.get(words[-1]) == role else []
            roles += [(role, words[1:])] if _ROLE_OF.get(words[0]) == role else []
        role, others = next(((r, o) for r, o in roles if r), (rest, []))
        whole = posixpath.join(folder, "_".join(filter(None, [*others, split]))) + ".array"
        groups.setdefault(whole, {}).setdefault(role, name)
    whole_sets = {path: files for path, files in groups.items() if "x" in files}
    if not any("y" in files for files in whole_sets.values()):
        return {}
    nameless = {p: f for p, f in whole_sets.items() if not _without_splits(p) and "y" in f}
    training = any(split_of(path) in (None, "train") for path in nameless)
    return nameless if training else whole_sets


def _without_splits(path: str) -> str:
    return "".join(take_split(step)[0] for step in path.removesuffix(".array").split("/"))
