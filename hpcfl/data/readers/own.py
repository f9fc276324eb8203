"""Tell what form a user's own data has."""

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpcfl.data.dataset import UNSPLIT, Dataset, some
from hpcfl.data.names import NAMED_SETS
from hpcfl.data.readers import layouts
from hpcfl.data.readers.archives import with_archives
from hpcfl.data.readers.arrays import read_hdf5, read_mat, read_npy_files, read_npz
from hpcfl.data.readers.conventions import PARQUET, TABLES, suffix_of, take_split, without_suffix
from hpcfl.data.readers.folders import find_lists, pictures_in, read_images, read_lists
from hpcfl.data.readers.joining import Piece, join
from hpcfl.data.readers.leaf import read_leaf
from hpcfl.data.readers.tree import File, Tree, is_archive, open_archive, walk
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError
from hpcfl.options import suggest


def _read_table(file: File, reading: Reading) -> Dataset:
    from hpcfl.data.readers.tables import read_table  # pyarrow takes a while to load.

    return read_table(file, reading)


_READERS: dict[str, Callable[[File, Reading], Dataset]] = {
    ".npz": read_npz,
    ".mat": read_mat,
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), read_hdf5),
    ".json": read_leaf,
    **dict.fromkeys(TABLES, _read_table),
}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_TEST_SUFFIXES = {".data": ".test", ".trn": ".tst"}
_FEW_PICTURES = 9
"""A folder of tables may hold some figures."""


@dataclass(frozen=True)
class Reader:
    """The files that a data set comes from, and how to read them."""

    name: str
    files: Mapping[str, str | os.PathLike[str]]
    """Their names here, and their content, go into the store's name."""
    read: Callable[[], Dataset]
    resizes: bool = False
    """Whether they may be image files, which `input.size` applies to as they are stored."""
    revised: bool = False
    """Whether version 0.1.0 may have read them otherwise, or kept too little of what it read."""


def find_own(dataset: str, reading: Reading) -> Reader:
    path, place = Path(dataset).expanduser(), f"{reading.place}.dataset"
    if path.is_dir():
        paths = walk(path)
        tree = {name: File(full) for name, full in paths.items()}
        tables = [name for name in tree if suffix_of(name) in TABLES]
        # DomainNet's lists are read as ever, and reading it again would take hours.
        lists = [name for name in tables if suffix_of(name) == ".txt" and take_split(name)[1]]
        revised = tables != lists or (not lists and sum(map(is_archive, tree)) > 1)
        return Reader("folder", paths, lambda: _read_tree(str(path), tree, reading), True, revised)
    if not path.is_file():
        hint = "check the path" if "/" in dataset else suggest(dataset, NAMED_SETS)
        raise InputError(f"{place}: {dataset} is no file, folder or named set; {hint}")
    if is_archive(path.name):

        def read() -> Dataset:
            return _read_tree(str(path), open_archive(File(str(path))), reading)

        return Reader("archive", {"": path}, read, True, True)
    suffix = suffix_of(path.name)
    if suffix in _PICKLES:
        raise InputError(f"{place}: {path} is a pickle, which could run code; save it as .npz")
    if suffix not in _READERS:
        raise InputError(
            f"{place}: {path} is of no known kind; use a folder, a zip or tar archive, "
            f"or a file that ends in {', '.join(_READERS)}"
        )
    files = {"train": path, **_siblings(path, reading)}
    return Reader(
        suffix, files, lambda: _read_with_siblings(files, reading), revised=suffix in TABLES
    )


def _siblings(path: Path, reading: Reading) -> dict[str, Path]:
    """`test.csv` beside `train.csv`, unless a share to hold out is given in its place."""
    wanted = [s for s in ("validation", "test") if not getattr(reading.options, s)]
    rest, split = take_split(path.name)
    if split != "train":
        test = path.with_suffix(_TEST_SUFFIXES.get(path.suffix.lower(), path.suffix))
        return {"test": test} if test != path and test.is_file() and "test" in wanted else {}
    beside = ((other, *take_split(other.name)) for other in sorted(path.parent.iterdir()))
    return {s: other for other, r, s in beside if s in wanted and s and r.lower() == rest.lower()}


def _read_with_siblings(paths: dict[str, Path], reading: Reading) -> Dataset:
    files = {split: File(str(path)) for split, path in paths.items()}
    main, read = files["train"], _READERS[suffix_of(paths["train"].name)]
    if _holds_images(main):
        splits = [(split if len(files) > 1 else UNSPLIT, "", file) for split, file in files.items()]
        return _read_image_parquet(main.name, splits, reading)
    first = read(main, reading)
    if len(files) == 1 or len(first.splits) > 1:
        return first

    def pieces() -> Iterator[Piece]:
        yield Piece(first, "train")
        for split in sorted(files.keys() - {"train"}):
            reading.note(f"the {split} split is read from {paths[split].name}")
            try:
                yield Piece(read(files[split], reading), split)
            except InputError as error:
                option = f"{reading.place}.{split}"
                raise InputError(f"{error}. To go without that file, set {option} = 0.2") from None

    return join(main.name, pieces(), reading.place)


def _holds_images(file: File) -> bool:
    if suffix_of(file.name) not in PARQUET:
        return False
    from hpcfl.data.readers.image_parquet import holds_images

    return holds_images(file)


def _read_image_parquet(
    origin: str, files: list[tuple[str, str, File]], reading: Reading
) -> Dataset:
    from hpcfl.data.readers.image_parquet import read_image_parquet

    return read_image_parquet(origin, files, reading)


def _read_tree(origin: str, tree: Tree, reading: Reading) -> Dataset:
    tree = _without_raw_data(tree)
    if lists := find_lists(tree):
        return read_lists(origin, with_archives(tree, reading, listed=True), lists, reading)
    kinds = set(map(suffix_of, tree))
    if not kinds & {*layouts.PLAINLY_DATA, ".npy"} and not pictures_in(tree):
        tree = with_archives(tree, reading)
        if lists := find_lists(tree):
            return read_lists(origin, tree, lists, reading)
    elif kinds & set(TABLES) and not _is_mostly_pictures(tree) and any(map(is_archive, tree)):
        with contextlib.suppress(InputError):  # The archive may have nothing to do with the table.
            if _is_mostly_pictures(opened := with_archives(tree, reading.aside())):
                reading.corrections.append("the images in the archives were not read")
                tree = opened
    if _is_mostly_pictures(tree):
        return read_images(origin, tree, reading)
    if arrays := [name for name in tree if name.lower().endswith(".npy")]:
        return _read_npy(origin, tree, arrays, reading)
    if groups := layouts.array_groups([name for name in tree if suffix_of(name) in TABLES]):
        return _read_tables_apart(origin, tree, groups, reading)
    return _read_files(origin, tree, layouts.data_files(origin, tree, reading), reading)


def _without_raw_data(tree: Tree) -> Tree:
    """PFLlib's generators leave what they downloaded beside `train` and `test`."""
    tops = {found[1] for name in tree if (found := re.fullmatch(r"(.*/|)train/0\.npz", name))}
    downloads = tuple(f"{top}rawdata/" for top in tops)
    return {name: file for name, file in tree.items() if not name.startswith(downloads)}


def _is_mostly_pictures(tree: Tree) -> bool:
    pictures, kinds = len(pictures_in(tree)), list(map(suffix_of, tree))
    plainly = sum(kind in (*layouts.PLAINLY_DATA, ".npy") for kind in kinds)
    perhaps = sum(kind in TABLES and kind != ".txt" for kind in kinds)
    return pictures > max(plainly, min(perhaps, _FEW_PICTURES))


def _read_files(origin: str, tree: Tree, names: list[str], reading: Reading) -> Dataset:
    """Files that are named for no split are also domains."""
    paths = layouts.below_top(names)
    splits = layouts.splits_of(paths.values())
    sites = layouts.sites_of(splits)
    if _holds_images(tree[names[0]]):
        files = [(splits[path], sites[path], tree[name]) for name, path in paths.items()]
        return _read_image_parquet(origin, files, reading)

    def piece(name: str, path: str) -> Piece:
        domain = path.rsplit(".", 1)[0] if splits[path] == UNSPLIT and len(names) > 1 else ""
        dataset = _READERS[suffix_of(name)](tree[name], reading)
        return Piece(dataset, splits[path], sites[path], domain)

    return join(origin, map(piece, paths, paths.values()), reading.place)


def _read_npy(origin: str, tree: Tree, names: list[str], reading: Reading) -> Dataset:
    groups = layouts.array_groups(names)
    if len(set(layouts.sites_of(layouts.splits_of(groups)).values())) < 2:
        paths = layouts.below_top(names)
        return read_npy_files(origin, {paths[name]: tree[name] for name in names}, reading)

    def read(files: dict[str, File]) -> Dataset:
        arrays = {f"{role}.npy": file for role, file in files.items()}
        return read_npy_files(without_suffix(files["x"].name), arrays, reading)

    return _join_groups(origin, tree, groups, read, reading)


def _read_tables_apart(
    origin: str, tree: Tree, groups: dict[str, dict[str, str]], reading: Reading
) -> Dataset:
    from hpcfl.data.readers.tables import read_files_apart

    roles = ("x", "y", "client", "domain")
    groups = {path: {r: own[r] for r in roles if r in own} for path, own in groups.items()}
    return _join_groups(origin, tree, groups, lambda fs: read_files_apart(fs, reading), reading)


def _join_groups(
    origin: str,
    tree: Tree,
    groups: dict[str, dict[str, str]],
    read: Callable[[dict[str, File]], Dataset],
    reading: Reading,
) -> Dataset:
    splits = layouts.splits_of(groups)
    sites, used = layouts.sites_of(splits), {n for own in groups.values() for n in own.values()}
    for own in groups.values():
        if "y" not in own:
            raise InputError(f"{tree[own['x']]} has no file of labels; add it, or move this away")
    first = next(iter(groups.values()))
    named = ", ".join(f"{role} from {posixpath.basename(name)}" for role, name in first.items())
    reading.note(f"each array has its own file: {named}")
    if passed := [name for name in tree if name not in used]:
        reading.note(f"passed over, as no part of the data: {some(passed, 3)}")
    pieces = (
        Piece(read({role: tree[name] for role, name in own.items()}), splits[path], sites[path])
        for path, own in groups.items()
    )
    return join(origin, pieces, reading.place)
