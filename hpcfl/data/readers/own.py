"""Tell what form a user's own data has."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpcfl.data.dataset import UNSPLIT, Dataset, some
from hpcfl.data.names import NAMED_SETS
from hpcfl.data.readers.arrays import read_hdf5, read_mat, read_npy_files, read_npz
from hpcfl.data.readers.conventions import split_of, take_split
from hpcfl.data.readers.folders import find_lists, pictures_in, read_folders, read_lists
from hpcfl.data.readers.leaf import read_leaf
from hpcfl.data.readers.pile import Pile
from hpcfl.data.readers.tables import read_table
from hpcfl.data.readers.tree import File, Tree, is_archive, open_archive, walk
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Spool, blocks
from hpcfl.data.words import key
from hpcfl.errors import InputError
from hpcfl.options import suggest

_READERS: dict[str, Callable[[File, Reading], Dataset]] = {
    ".npz": read_npz,
    ".mat": read_mat,
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), read_hdf5),
    ".json": read_leaf,
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_table),
}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


@dataclass(frozen=True)
class Reader:
    """The files that a data set comes from, and how to read them."""

    name: str
    files: Mapping[str, str | os.PathLike[str]]
    """Their names here, and their content, go into the store's name."""
    read: Callable[[], Dataset]
    resizes: bool = False
    """Whether they may be image files, which `input.size` applies to as they are stored."""


def find_own(dataset: str, reading: Reading) -> Reader:
    path, place = Path(dataset).expanduser(), f"{reading.place}.dataset"
    if path.is_dir():
        paths = walk(path)
        tree = {name: File(full) for name, full in paths.items()}
        return Reader("folder", paths, lambda: _read_tree(str(path), tree, reading), True)
    if not path.is_file():
        hint = "check the path" if "/" in dataset else suggest(dataset, NAMED_SETS)
        raise InputError(f"{place}: {dataset} is no file, folder or named set; {hint}")
    if is_archive(path.name):
        file = File(str(path))
        return Reader(
            "archive", {"": path}, lambda: _read_tree(str(path), open_archive(file), reading), True
        )
    suffix = _suffix(path.name)
    if suffix in _PICKLES:
        raise InputError(f"{place}: {path} is a pickle, which could run code; save it as .npz")
    if suffix not in _READERS:
        raise InputError(
            f"{place}: {path} is of no known kind; use a folder, a zip or tar archive, "
            f"or a file that ends in {', '.join(_READERS)}"
        )
    files = {"train": path, **_siblings(path, reading)}
    return Reader(suffix, files, lambda: _read_with_siblings(files, reading))


def _suffix(name: str) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix


def _siblings(path: Path, reading: Reading) -> dict[str, Path]:
    """`test.csv` beside `train.csv`, unless a share to hold out is given in its place."""
    rest, split = take_split(path.name)
    if split != "train":
        return {}
    wanted = [s for s in ("validation", "test") if not getattr(reading.options, s)]
    beside = ((other, *take_split(other.name)) for other in sorted(path.parent.iterdir()))
    return {s: other for other, r, s in beside if s in wanted and s and r.lower() == rest.lower()}


def _read_with_siblings(files: dict[str, Path], reading: Reading) -> Dataset:
    read = _READERS[_suffix(files["train"].name)]
    main = read(File(str(files["train"])), reading)
    if len(files) == 1 or len(main.splits) > 1:
        return main
    others = [(s, read(File(str(path)), reading)) for s, path in files.items() if s != "train"]
    for split, other in others:
        reading.notes.append(f"the {split} split is read from {files[split].name}")
        other.empty_clients = []
    return _join(main.origin, [("train", main), *others])


def _read_tree(origin: str, tree: Tree, reading: Reading) -> Dataset:
    if lists := find_lists(tree):
        return read_lists(origin, _with_archives(tree), lists, reading)
    kinds = {_suffix(name) for name in tree} & {*_READERS, ".npy"} - {".txt"}
    if not kinds and not pictures_in(tree):
        tree = _with_archives(tree)
        if lists := find_lists(tree):
            return read_lists(origin, tree, lists, reading)
    return _read_unpacked(origin, tree, reading)


def _with_archives(tree: Tree) -> Tree:
    """With the content of each archive that has not been unpacked beside itself."""
    opened, folders = Tree(), {name.rpartition("/")[0] + "/" for name in tree}
    for name in filter(is_archive, tree):
        stem = re.sub(r"(\.tar)?\.\w+$", "", name)
        if not any(folder.startswith(f"{stem}/") for folder in folders):
            beside = name[: name.rfind("/") + 1]
            opened |= {beside + inner: file for inner, file in open_archive(tree[name]).items()}
    return dict(sorted((opened | {k: v for k, v in tree.items() if not is_archive(k)}).items()))


def _read_unpacked(origin: str, tree: Tree, reading: Reading) -> Dataset:
    files = [name for name in tree if _suffix(name) in _READERS.keys() - {".txt"}]
    arrays = [name for name in tree if name.lower().endswith(".npy")]
    if len(pictures_in(tree)) > len(files) + len(arrays):
        return read_folders(origin, tree, reading)
    top = len(os.path.commonpath([name.rpartition("/")[0] for name in arrays or files] or [""]))
    if arrays:
        return read_npy_files(
            origin, {name[top:].lstrip("/"): tree[name] for name in arrays}, reading
        )
    if not files:
        raise InputError(
            f"{origin} holds no images, tables or arrays, only {some(list(tree), 5) or 'nothing'}; "
            "check the path"
        )
    splits = {name: split_of(name[top:]) for name in files}
    if any(splits.values()):
        if others := [name for name in files if not splits[name]]:
            reading.notes.append(f"passed over, as named for no split: {some(others, 3)}")
        files = [name for name in files if splits[name]]
    if len(kinds := sorted({_suffix(name) for name in files})) > 1:
        raise InputError(
            f"{origin} holds {' and '.join(kinds)} files; name one file, or keep one kind"
        )
    pieces = [(splits[name] or UNSPLIT, _READERS[kinds[0]](tree[name], reading)) for name in files]
    for name, (split, piece) in zip(files, pieces, strict=True):
        if split == UNSPLIT and len(files) > 1:
            for own in piece.splits.values():
                own.setdefault(
                    "domain", np.full(len(own["x"]), name[top:].lstrip("/").rsplit(".", 1)[0])
                )
        if split not in (UNSPLIT, "train"):
            piece.empty_clients = []
    return _join(origin, pieces)


def _join(origin: str, pieces: list[tuple[str, Dataset]]) -> Dataset:
    """Each file counts for the split that it is named for, unless it has its own splits."""
    first = pieces[0][1]
    piles: dict[str, Pile] = {}
    files: dict[str, list[str]] = {}
    for named, piece in pieces:
        piece.check()
        _align_columns(piece, first)
        for own, arrays in piece.splits.items():
            split = named if own == UNSPLIT else own
            piles.setdefault(split, Pile()).add(arrays, piece.origin)
            files.setdefault(split, []).append(piece.origin)
    if UNSPLIT in piles and len(piles) > 1:
        raise InputError(f"{files[UNSPLIT][0]} has no splits, and other files do; save them alike")
    return Dataset(
        origin,
        {split: pile.arrays() for split, pile in piles.items()},
        first.images,
        {split: names[0] for split, names in files.items() if len(names) == 1},
        empty_clients=[client for _, piece in pieces for client in piece.empty_clients],
    )


def _align_columns(table: Dataset, first: Dataset) -> None:
    own, wanted = [key(name) for name in table.columns], [key(name) for name in first.columns]
    if odd := sorted(set(own) ^ set(wanted)):
        raise InputError(
            f"{table.origin} and {first.origin} differ in the columns {some(odd)}; make them alike"
        )
    for arrays in table.splits.values() if own != wanted else ():
        ordered, order = Spool((len(own),), np.float64), [own.index(name) for name in wanted]
        for _, block in blocks(arrays["x"]):
            ordered.append(block[:, order])
        arrays["x"] = ordered
