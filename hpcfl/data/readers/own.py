"""Find a user's own data: a file, a folder or an archive."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpcfl.data.dataset import Dataset
from hpcfl.data.names import NAMED_SETS
from hpcfl.data.readers.conventions import TABLES, suffix_of, take_split, without_suffix
from hpcfl.data.readers.files import READERS, read_with_siblings, siblings
from hpcfl.data.readers.folders import find_lists
from hpcfl.data.readers.forms import read_tree
from hpcfl.data.readers.tree import File, is_archive, open_archive, walk
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError
from hpcfl.options import suggest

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
    revised: Callable[[], bool] = lambda: False
    """Whether version 0.1.0 may have read them otherwise, or kept too little of what it read."""


def find_own(dataset: str, reading: Reading) -> Reader:
    path, place = Path(dataset).expanduser(), f"{reading.place}.dataset"
    if path.is_dir():
        return _find_folder(path, reading)
    if not path.is_file():
        hint = "check the path" if "/" in dataset else suggest(dataset, NAMED_SETS)
        raise InputError(f"{place}: {dataset} is no file, folder or named set; {hint}")
    if is_archive(path.name):

        def read() -> Dataset:
            return read_tree(str(path), open_archive(File(str(path))), reading)

        return Reader("archive", {"": path}, read, True, lambda: True)
    suffix = suffix_of(path.name)
    if suffix in _PICKLES:
        raise InputError(f"{place}: {path} is a pickle, which could run code; save it as .npz")
    if suffix not in READERS:
        raise InputError(
            f"{place}: {path} is of no known kind; use a folder, a zip or tar archive, "
            f"or a file that ends in {', '.join(READERS)}"
        )
    files = {"train": path, **siblings(path, reading)}
    return Reader(
        suffix, files, lambda: read_with_siblings(files, reading), False, lambda: suffix in TABLES
    )


def _find_folder(path: Path, reading: Reading) -> Reader:
    paths = walk(path)
    if isinstance(lists := reading.options.client_rows, str):
        paths = {k: v for k, v in paths.items() if os.path.normpath(v) != os.path.normpath(lists)}
    tree = {name: File(full) for name, full in paths.items()}

    def revised() -> bool:
        """Lists that are all alike are read as ever, and reading DomainNet again takes hours."""
        stems = (without_suffix(name).rpartition("/")[2] for name in find_lists(tree))
        return len({bool(take_split(stem)[0]) for stem in stems}) != 1

    return Reader("folder", paths, lambda: read_tree(str(path), tree, reading), True, revised)
