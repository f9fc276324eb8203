"""Image files, labelled by the folders that hold them, by tables or by lists."""

import contextlib
import posixpath
from dataclasses import replace

from hpcfl.data.dataset import Dataset, some
from hpcfl.data.readers.images.classes import (
    by_class_folders,
    by_site_folders,
    check_classes,
    unlabelled_tests,
)
from hpcfl.data.readers.images.index import ImageIndex
from hpcfl.data.readers.images.lists import find_lists, read_lists
from hpcfl.data.readers.images.names import could_be_classes
from hpcfl.data.readers.images.samples import (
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
        samples = _by_tables(origin, tree, plainly, reading)
        samples = samples or _by_folders(origin, tree, plainly, reading)
    if plainly and {replace(sample, site="") for sample in samples} == set(plainly):
        sites = {sample.path: sample.site for sample in samples}
        samples = [replace(sample, site=sites[sample.path]) for sample in plainly]
    elif plainly:
        reading.corrections.append("not all the image folders are classes, domains and splits")
    return read_samples(origin, tree, samples, reading)


def _by_folders(origin: str, tree: Tree, plainly: list[Sample], reading: Reading) -> list[Sample]:
    """`plainly` is how `by_class_folders` reads all the images, if it can."""
    pictures = pictures_in(tree)
    skipped = set(unlabelled_tests(pictures))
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
    else:
        samples = plainly or by_class_folders(origin, tree, pictures)
    used = skipped | {sample.path for sample in samples}
    if others := [name for name in tree if name not in used]:
        reading.note(f"passed over, as no images of a class: {some(others, 3)}")
    check_classes(origin, samples, reading)
    return samples


def _placings(samples: list[Sample]) -> list[tuple[str, str]]:
    return [(sample.path, sample.split) for sample in samples]


def _by_tables(
    origin: str, tree: Tree, plainly: list[Sample], reading: Reading
) -> list[Sample] | None:
    """None if no table has a say. Class folders give way to a table only on request."""
    pictures, options = pictures_in(tree), reading.options
    if not (paths := possible_tables(tree, pictures)):
        return None
    index, classed = ImageIndex(pictures), _lie_in_classes(pictures, plainly)
    foldered: list[Sample] = []
    with contextlib.suppress(InputError):
        foldered = _by_folders(origin, tree, plainly, reading.aside()) if classed else []
    if foldered and options.label is None and options.client is None:
        for path in (path for path in paths if may_name_images(tree[path], index)):
            _check_against(path, tree, foldered, index, reading)
        return None
    # Plain folders are read without pyarrow, which is slow to import.
    from hpcfl.data.readers.images.labelling import Labelling, note_disagreement
    from hpcfl.data.readers.images.tables import load_tables

    if not (tables := load_tables(tree, paths, index, reading)):
        one_folder = len({sample.label for sample in plainly}) < 2
        if not classed and (options.label is not None or one_folder):
            raise InputError(
                f"{origin} has no folder for each class, and no column of {some(paths, 3)} names "
                f"its images, such as {pictures[0]}; add a column of their file names"
            )
        return None
    labelling = Labelling(tree, tables, index, reading)
    if foldered and options.label is None:
        note_disagreement(tables, foldered, index, reading)
        return labelling.with_tags(_by_folders(origin, tree, plainly, reading), ("client",))
    # The folders above the classes still say where an image belongs.
    samples, places = labelling.samples(), {sample.path: sample for sample in foldered}
    if any(sample.domain or sample.path not in places for sample in samples):
        return samples
    return [
        replace(s, domain=places[s.path].domain, site=s.site or places[s.path].site)
        for s in samples
    ]


def _check_against(
    path: str, tree: Tree, samples: list[Sample], index: ImageIndex, reading: Reading
) -> None:
    """A table beside class folders gives a note at most, whatever is wrong with it."""
    from hpcfl.data.readers.images.labelling import note_disagreement
    from hpcfl.data.readers.images.tables import load_tables

    try:
        note_disagreement(
            load_tables(tree, [path], index, reading.aside()), samples, index, reading
        )
    except InputError as error:
        reading.note(f"the folders are taken for the classes, and a table is passed over: {error}")


def _lie_in_classes(pictures: list[str], plainly: list[Sample]) -> bool:
    """Whether the innermost folders could be the classes. Stray images do not count."""
    paths = [sample.path for sample in plainly] or pictures
    folders = {posixpath.basename(posixpath.dirname(path)) for path in paths}
    return len(folders) < len(paths) and could_be_classes(folders)
