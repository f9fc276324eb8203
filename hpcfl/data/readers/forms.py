"""Tell what form the data in a folder or archive has."""

import contextlib
import re

from hpcfl.data.dataset import Dataset
from hpcfl.data.readers.archives import with_archives
from hpcfl.data.readers.array_files import read_npy_tree, read_tables_apart, tables_apart
from hpcfl.data.readers.candidates import PLAINLY_DATA, data_files
from hpcfl.data.readers.conventions import TABLES, split_of, suffix_of
from hpcfl.data.readers.files import read_files
from hpcfl.data.readers.folders import find_lists, pictures_in, read_images, read_lists
from hpcfl.data.readers.images.index import ImageIndex
from hpcfl.data.readers.images.masks import read_masked_images
from hpcfl.data.readers.images.search import may_name_images, possible_tables
from hpcfl.data.readers.tree import Tree, is_archive
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError

_FEW_PICTURES = 9
"""A folder of tables may hold some figures."""


def read_tree(origin: str, tree: Tree, reading: Reading) -> Dataset:
    tree = _without_raw_data(tree)
    if reading.labels.kind != "masks" and (lists := find_lists(tree)):
        return read_lists(origin, with_archives(tree, reading, listed=True), lists, reading)
    if any(map(is_archive, tree)) and _needs_archives(tree, reading):
        tree = with_archives(tree, reading)
        if lists := find_lists(tree):
            return read_lists(origin, tree, lists, reading)
    if _is_mostly_pictures(tree) and reading.labels.kind == "masks":
        return read_masked_images(origin, tree, reading)
    if _is_mostly_pictures(tree):
        return read_images(origin, tree, reading)
    if any(name.lower().endswith(".npy") for name in tree):
        return read_npy_tree(origin, tree, reading)
    if groups := tables_apart(tree, reading):
        return read_tables_apart(origin, tree, groups, reading)
    return read_files(origin, tree, data_files(origin, tree, reading), reading)


def _without_raw_data(tree: Tree) -> Tree:
    """PFLlib's generators leave what they downloaded beside `train` and `test`."""
    tops = {found[1] for name in tree if (found := re.fullmatch(r"(.*/|)train/0\.npz", name))}
    downloads = tuple(f"{top}rawdata/" for top in tops)
    return {name: file for name, file in tree.items() if not name.startswith(downloads)}


def _needs_archives(tree: Tree, reading: Reading) -> bool:
    """Beside other data, an archive is likely a copy, unless it has the images of a table."""
    data = [name for name in tree if suffix_of(name) in (*PLAINLY_DATA, ".npy")]
    if not pictures_in(tree) and all(split_of(name) in ("validation", "test") for name in data):
        return True
    if _is_mostly_pictures(tree) or not any(suffix_of(name) in TABLES for name in data):
        return False
    with contextlib.suppress(InputError):
        if _is_mostly_pictures(opened := with_archives(tree, reading.aside())):
            index = ImageIndex(pictures := pictures_in(opened))
            if any(may_name_images(opened[k], index) for k in possible_tables(opened, pictures)):
                reading.corrections.append("the images in the archives were not read")
                return True
    return False


def _is_mostly_pictures(tree: Tree) -> bool:
    pictures, kinds = len(pictures_in(tree)), list(map(suffix_of, tree))
    plainly = sum(kind in (*PLAINLY_DATA, ".npy") for kind in kinds)
    perhaps = sum(kind in TABLES and kind != ".txt" for kind in kinds)
    return pictures > max(plainly, min(perhaps, _FEW_PICTURES))
