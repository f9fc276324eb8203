"""Which files of a folder are the data, and which are notes, code books or copies."""

import posixpath
import re

from hpcfl.data.dataset import some
from hpcfl.data.readers.conventions import (
    ARRAYS,
    PROSE,
    ROLES,
    SHARD,
    TABLES,
    split_of,
    suffix_of,
    take_split,
    without_suffix,
)
from hpcfl.data.readers.layouts import below_top
from hpcfl.data.readers.tree import File, Tree, is_archive
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError

PLAINLY_DATA = (*ARRAYS, ".json", ".csv", ".tsv", ".tab")
"""Tables with other suffixes count where there are none of these, or as further clients."""
_STAGE = re.compile(
    r"(raw|originals?|(pre)?processed|prepared|clean(ed)?|final|converted|[ct]sv|excel|xlsx?)?"
    r"(data|files)?"
)
"""In a folder's name, such a word tells what was done to a file, and not whose it is."""


def data_files(origin: str, tree: Tree, reading: Reading) -> list[str]:
    """Files of one kind. Tables of any format are one kind."""
    every = [
        name
        for name in tree
        if suffix_of(name) in PLAINLY_DATA
        or (suffix_of(name) in TABLES and not PROSE.search(posixpath.basename(name)))
    ]
    likely = [name for name in every if suffix_of(name) != ".json" or _is_leaf(tree[name])]
    plain = [name for name in likely if suffix_of(name) in PLAINLY_DATA]
    shards = [name for name in likely if SHARD.search(name) and name not in plain]
    if shards and plain and not any(map(split_of, plain)):
        reading.corrections.append(f"{plain[0]} was read in place of the shards")
        plain = shards
    files = plain or [name for name in likely if suffix_of(name) != ".txt"] or likely or every
    if not files:
        raise InputError(
            f"{origin} holds no images, tables or arrays, only {some(list(tree), 5) or 'nothing'}; "
            "check the path"
        )
    files = named_for_splits(files)
    if suffix_of(files[0]) in TABLES:
        others = [name for name in every if suffix_of(name) not in PLAINLY_DATA]
        files = _with_tables_alike(files, others, tree, reading)
    if passed := sorted(set(every) - set(files)):
        reading.note(f"passed over, as no part of the data: {some(passed, 5)}")
    if packed := list(filter(is_archive, tree)):
        reading.note(f"passed over: {some(packed, 3)}; unpack any that is part of the data")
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


def named_for_splits(files: list[str]) -> list[str]:
    """Where some are named for training, those that are named for no split are something else."""
    splits = {name: split_of(path) for name, path in below_top(files).items()}
    return [name for name in files if splits[name]] if "train" in splits.values() else files


def _with_tables_alike(
    files: list[str], others: list[str], tree: Tree, reading: Reading
) -> list[str]:
    """One hospital sends a CSV file and the next a workbook. But `heart_raw.xlsx` beside
    `heart.csv` is a copy, and joining it would train on test rows."""
    copies, doubtful = _namesakes(others, files)
    if not (others := [other for other in others if other not in copies]):
        return files
    from hpcfl.data.readers.tables import column_names

    wanted = column_names(tree[files[0]], reading)
    alike = [name for name in others if wanted and column_names(tree[name], reading) >= wanted]
    has_owners = reading.options.client is not None or wanted & {*ROLES["client"], "domain"}
    if has_owners or not (reading.by_client or reading.chooses_domains):
        have = {split_of(name) or "train" for name in files}
        lacks_test = all(map(split_of, files)) and have == {"train"} and not reading.options.test
        needed = [k for k in alike if (split_of(k) or "train") not in have]
        needed = needed if lacks_test or "train" not in have else []
        if unread := some(sorted(set(alike) - set(needed)), 5):
            reading.note(
                f"not read, though they have the data's columns: {unread}. "
                f"If they are no copies, save them as {suffix_of(files[0])}"
            )
        alike = needed
    elif unsure := [name for name in alike if name in doubtful]:
        raise InputError(
            f"{tree[unsure[0]]} could be a copy of {doubtful[unsure[0]]}, or another client's "
            f"data; move it away if it is a copy, and otherwise save it as {suffix_of(files[0])}"
        )
    joined = named_for_splits(sorted([*files, *alike]))
    if not (added := some(sorted(set(joined) - set(files)), 5)):
        return files
    reading.note(f"also read, as they have the data's columns: {added}")
    reading.corrections.append(f"{added} was not read")
    return joined


def _namesakes(others: list[str], files: list[str]) -> tuple[set[str], dict[str, str]]:
    """Those that are named after one of the files, or the other way round.

    First come the copies, and then each that may be a copy or another client's, with that file.
    """
    named = {name: _place_and_stem(name) for name in files}
    # Where each client's folder has a file of one name, the folder tells whose it is.
    alike = len({stem for _, stem in named.values()}) == 1 and "/" in files[0]
    common = set.intersection(*(folders for folders, _ in named.values())) if files else set()
    copies, doubtful = set(), {}
    for other in others:
        place, name = _place_and_stem(other)
        for file, (folders, stem) in named.items():
            short, long = sorted((stem, name), key=len)
            if not long.startswith(short) or long[len(short) :][:1].isalnum():
                continue
            usual = alike or take_split(stem)[0] in ("", "data")
            telling = folders - common
            matches = telling <= place and any(take_split(folder)[0] for folder in telling)
            if not usual or folders <= place or (matches and place <= folders):
                copies.add(other)
            elif matches and len({split_of(other), split_of(file)} - {None}) < 2:
                doubtful[other] = file
    return copies, {other: file for other, file in doubtful.items() if other not in copies}


def _place_and_stem(path: str) -> tuple[set[str], str]:
    *folders, stem = without_suffix(path).casefold().split("/")
    words = ([w for w in re.split(r"[\W_]+", f) if not _STAGE.fullmatch(w)] for f in folders)
    return {"_".join(own) for own in words} - {""}, stem
