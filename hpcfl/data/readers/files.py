"""Files that each hold whole samples: one, with its test file, or one for each client."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from hpcfl.data.dataset import UNSPLIT, Dataset, some
from hpcfl.data.readers import layouts
from hpcfl.data.readers.arrays import read_hdf5, read_mat, read_npz
from hpcfl.data.readers.conventions import PARQUET, SHARD, TABLES, split_of, suffix_of, take_split
from hpcfl.data.readers.joining import Piece, join
from hpcfl.data.readers.leaf import read_leaf
from hpcfl.data.readers.tree import File, Tree
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError


def _read_table(file: File, reading: Reading) -> Dataset:
    from hpcfl.data.readers.tables import read_table  # pyarrow takes a while to load.

    return read_table(file, reading)


READERS: dict[str, Callable[[File, Reading], Dataset]] = {
    ".npz": read_npz,
    ".mat": read_mat,
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), read_hdf5),
    ".json": read_leaf,
    **dict.fromkeys(TABLES, _read_table),
}
_TEST_SUFFIXES = {".data": ".test", ".trn": ".tst"}


def siblings(path: Path, reading: Reading) -> dict[str, Path]:
    """`test.csv` beside `train.csv`, unless a share to hold out is given in its place."""
    wanted = [s for s in ("validation", "test") if not getattr(reading.options, s)]
    rest, split = take_split(path.name)
    if split != "train":
        test = path.with_suffix(_TEST_SUFFIXES.get(path.suffix.lower(), path.suffix))
        return {"test": test} if test != path and test.is_file() and "test" in wanted else {}
    beside = ((other, *take_split(other.name)) for other in sorted(path.parent.iterdir()))
    return {s: other for other, r, s in beside if s in wanted and s and r.lower() == rest.lower()}


def read_with_siblings(paths: dict[str, Path], reading: Reading) -> Dataset:
    files = {split: File(str(path)) for split, path in paths.items()}
    main, read = files["train"], READERS[suffix_of(paths["train"].name)]
    if SHARD.search(paths["train"].name):
        reading.note(f"{paths['train'].name} is one shard; name its folder to read them all")
    if _holds_images(main):
        splits = [(split if len(files) > 1 else UNSPLIT, "", file) for split, file in files.items()]
        return _read_image_parquet(main.name, splits, reading)
    if "test" in files and _lacks_labels(files["test"], main, reading):
        del files["test"]
    if len(files) == 1:
        return read(main, reading)
    reading = replace(reading, several=True)
    if len((first := read(main, reading)).splits) > 1:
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

    return join(main.name, pieces(), reading)


def read_files(origin: str, tree: Tree, names: list[str], reading: Reading) -> Dataset:
    """Where no file is named for a split, each is also a domain."""
    paths = layouts.below_top(names)
    splits = layouts.splits_of(paths.values())
    sites = layouts.sites_of(splits)
    if _holds_images(tree[names[0]]):
        files = [(splits[path], sites[path], tree[name]) for name, path in paths.items()]
        return _read_image_parquet(origin, files, reading)
    held = [name for name in names if splits[paths[name]] not in (UNSPLIT, "train")]
    if held and (rest := sorted(set(names) - set(held))):
        held = [name for name in held if not _lacks_labels(tree[name], tree[rest[0]], reading)]
        paths = {name: paths[name] for name in sorted([*rest, *held])}
        if not held:
            splits = dict.fromkeys(splits, UNSPLIT)
        elif not split_of(paths[rest[0]]):
            reading.note(f"held out, as named for testing or validation: {some(held, 5)}")
    reading = replace(reading, several=len(paths) > 1)

    def piece(name: str, path: str) -> Piece:
        domain = path.rsplit(".", 1)[0] if splits[path] == UNSPLIT and len(paths) > 1 else ""
        dataset = READERS[suffix_of(name)](tree[name], reading)
        return Piece(dataset, splits[path], sites[path], domain)

    return join(origin, map(piece, paths, paths.values()), reading)


def _lacks_labels(test: File, train: File, reading: Reading) -> bool:
    """A competition's test table has every column but the label."""
    if suffix_of(test.name) not in TABLES:
        return False
    from hpcfl.data.readers.tables import column_names, label_names

    if column_names(test, reading):
        return False
    features = column_names(train, reading) - label_names(reading)
    if not features or column_names(test, reading, features) != features:
        return False
    reading.note(f"{test.name.rpartition('/')[2]} has no labels, and is passed over")
    return True


def _holds_images(file: File) -> bool:
    if suffix_of(file.name) not in PARQUET:
        return False
    from hpcfl.data.readers.image_parquet import holds_images

    return holds_images(file)


def _read_image_parquet(
    origin: str, files: list[tuple[str, str, File]], reading: Reading
) -> Dataset:
    from hpcfl.data.readers.image_parquet import read_image_parquet

    if reading.labels.kind in ("sets", "masks"):
        raise InputError(
            f"{origin}: images inside Parquet are read with one label each, and the task needs "
            f"{reading.labels.kind}; save them as image files or as arrays"
        )
    return read_image_parquet(origin, files, reading)
