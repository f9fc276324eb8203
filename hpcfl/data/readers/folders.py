"""Image files, labelled by the folders that hold them, by tables or by lists."""

import contextlib
import posixpath
from collections.abc import Collection
from dataclasses import replace

from hpcfl.data.dataset import Dataset, some
from hpcfl.data.readers.conventions import take_split
from hpcfl.data.readers.images.classes import (
    by_class_folders,
    by_site_folders,
    check_classes,
    unlabelled,
)
from hpcfl.data.readers.images.index import ImageIndex
from hpcfl.data.readers.images.lists import find_lists, read_lists
from hpcfl.data.readers.images.names import could_be_classes
from hpcfl.data.readers.images.samples import (
    FOLDER,
    Sample,
    note_unlabelled,
    read_samples,
    unsplit_if_all_train,
)
from hpcfl.data.readers.images.search import may_name_images, possible_tables
from hpcfl.data.readers.images.tiny_imagenet import by_tiny_imagenet
from hpcfl.data.readers.pictures import pictures_in
from hpcfl.data.readers.tree import Tree
from hpcfl.data.reading import Reading
from hpcfl.data.words import key
from hpcfl.errors import InputError

__all__ = ["find_lists", "pictures_in", "read_images", "read_lists"]


def read_images(origin: str, tree: Tree, reading: Reading) -> Dataset:
    """Where the result is that of plain class folders, so is its order, and the store is kept."""
    pictures, plainly = pictures_in(tree), list[Sample]()
    with contextlib.suppress(InputError):
        plainly = by_class_folders(origin, tree, pictures)
    if samples := by_tiny_imagenet(tree, pictures):
        reading.note("this is read as Tiny-ImageNet, with the labels in val_annotations.txt")
        note_unlabelled(sorted(set(pictures) - {sample.path for sample in samples}), reading)
    else:
        samples = _by_tables_or_folders(origin, tree, plainly, reading)
    if plainly and set(map(_as_in_folders, samples)) == set(plainly):
        found = {sample.path: sample for sample in samples}
        samples = [found[sample.path] for sample in plainly]
    elif plainly and not reading.corrections:
        reading.corrections.append("not all the image folders are classes, domains and splits")
    return read_samples(origin, tree, samples, reading)


def _as_in_folders(sample: Sample) -> Sample:
    return replace(sample, client="", site="")


def _by_folders(
    origin: str, tree: Tree, plainly: list[Sample], reading: Reading, tables: Collection[str] = ()
) -> list[Sample]:
    """`plainly` is how `by_class_folders` reads all the images, if it can."""
    pictures = pictures_in(tree)
    skipped = set(unlabelled(pictures))
    note_unlabelled(sorted(skipped), reading)
    pictures = [name for name in pictures if name not in skipped]
    samples = by_site_folders(pictures) or []
    if samples and _placings(samples) == _placings(plainly):
        samples = [replace(old, site=new.site) for old, new in zip(plainly, samples, strict=True)]
    elif samples:
        sites = sorted({sample.site for sample in samples} - {""})
        reading.note(
            f"the folders {some(sites, 3)} are read as clients, with common test images"
            if sites
            else "the images that are not in a test or validation folder are for training"
        )
    elif skipped:
        samples = unsplit_if_all_train(by_class_folders(origin, tree, pictures))
        # Unpacking often doubles a folder, and seg_train/seg_train is no domain.
        if all(take_split(sample.domain)[1] == sample.split for sample in samples):
            samples = [replace(sample, domain="") for sample in samples]
    else:
        samples = plainly or by_class_folders(origin, tree, pictures)
    used = {*skipped, *tables, *(sample.path for sample in samples)}
    if others := [name for name in tree if name not in used]:
        reading.note(f"passed over, as no images of a class: {some(others, 3)}")
    if certain := _says_folder(reading):
        reading.use("label")
    check_classes(origin, samples, certain, reading)
    return samples


def _says_folder(reading: Reading) -> bool:
    return reading.options.label is not None and key(reading.options.label) == FOLDER


def _placings(samples: list[Sample]) -> list[tuple[str, str]]:
    return [(sample.path, sample.split) for sample in samples]


def _by_tables_or_folders(
    origin: str, tree: Tree, plainly: list[Sample], reading: Reading
) -> list[Sample]:
    """Where the folders are the classes, tables may still give the splits and the owners."""
    pictures, options = pictures_in(tree), reading.options
    if not (paths := possible_tables(tree, pictures)):
        return _by_folders(origin, tree, plainly, reading)
    index, says_folder = ImageIndex(pictures), _says_folder(reading)
    classed, foldered = says_folder or _lie_in_classes(pictures, plainly), list[Sample]()
    with contextlib.suppress(InputError):
        foldered = _by_folders(origin, tree, plainly, reading.aside()) if classed else []
    optional = bool(foldered) and (options.label is None or says_folder) and options.client is None
    if optional and not (paths := [path for path in paths if may_name_images(tree[path], index)]):
        return _by_folders(origin, tree, plainly, reading)
    # Plain folders are read without pyarrow, which is slow to import.
    from hpcfl.data.readers.images import beside, columns, labelling, tables
    from hpcfl.data.readers.images.rows import Rows

    rows = Rows(tree, tables.load_tables(tree, paths, index, reading, optional), index, reading)
    if not rows.tables:
        one_folder = len({sample.label for sample in plainly}) < 2
        if not classed and (options.label is not None or one_folder):
            raise InputError(
                f"{origin} has no folder for each class, and no column of {some(paths, 3)} names "
                f"its images, such as {pictures[0]}; add a column of their file names"
            )
        return _by_folders(origin, tree, plainly, reading)
    by_folder = says_folder and FOLDER not in map(key, rows.names)
    columns.require_named_columns(rows.names, rows.files, reading, but="label" * by_folder)
    if foldered and options.label is None:
        by_folder = not beside.tables_hold_the_labels(rows, foldered)
    if not by_folder:
        return labelling.by_tables(rows, foldered)
    samples = _by_folders(origin, tree, plainly, reading, [table.path for table in rows.tables])
    return beside.placed_by_tables(rows, samples)


def _lie_in_classes(pictures: list[str], plainly: list[Sample]) -> bool:
    """Whether the innermost folders could be the classes. Stray images do not count."""
    paths = [sample.path for sample in plainly] or pictures
    folders = {posixpath.basename(posixpath.dirname(path)) for path in paths}
    return len(folders) < len(paths) and could_be_classes(folders)
