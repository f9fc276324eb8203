"""Image files with a mask file each, such as `images/7.jpg` and `masks/7.png`."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from hpcfl.data.dataset import SITE, UNSPLIT, Arrays, Dataset, some
from hpcfl.data.readers import layouts
from hpcfl.data.readers.conventions import PROSE, TABLES, suffix_of, take_split
from hpcfl.data.readers.pictures import (
    is_grey,
    opened,
    orientation,
    pictures_in,
    read_pictures,
    upright_size,
)
from hpcfl.data.readers.tree import File, Tree
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Spool
from hpcfl.data.words import key
from hpcfl.errors import InputError

_MASKS = r"masks?|labels?|annotations?|gt|ground_?truth|seg|segmentations?(class)?|trimaps?"
_IMAGES = re.compile(r"(jpeg)?images?|imgs?|frames?|")
_STEM_ENDS = re.compile(r"(.+)_(mask|seg|segmentation|gt|label)")
_MOST_GREY = 0.2
"""The share of a JPEG mask's pixels that may be neither dark nor light."""


@dataclass(frozen=True)
class _Name:
    is_mask: bool
    split: str | None
    folders: tuple[str, ...]
    """Those that say more than the split and the kind of file."""
    stem: str


def read_masked_images(origin: str, tree: Tree, reading: Reading) -> Dataset:
    pairs = _pairs(origin, tree, reading)
    paths = {
        image: posixpath.join("", *name.folders, name.split or "", "x.png")
        for image, (_, name) in pairs.items()
    }
    splits = layouts.splits_of(paths.values())
    sites, members = layouts.sites_of(splits), dict[str, list[str]]()
    # Test images often come without their masks, and a share is then held out.
    only_train = set(splits.values()) == {"train"}
    for image, path in paths.items():
        members.setdefault(UNSPLIT if only_train else splits[path], []).append(image)
    xs = read_pictures({k: [tree[image] for image in v] for k, v in members.items()}, reading)
    values = _plan_values([tree[mask] for mask, _ in pairs.values()], reading)
    _note_turned([(tree[image], tree[mask]) for image, (mask, _) in pairs.items()], reading)
    arrays: dict[str, Arrays] = {}
    for split, images in members.items():
        y = Spool(xs[split].shape[2:], np.int32)
        for image in images:
            y.append(_read_mask(tree[pairs[image][0]], tree[image], values, y.shape[1:])[None])
        owners = np.array([sites[paths[image]] for image in images])
        arrays[split] = {"x": xs[split], "y": y, SITE: owners}
    return Dataset(origin, arrays, images=True)


def _pairs(origin: str, tree: Tree, reading: Reading) -> dict[str, tuple[str, _Name]]:
    """For each image that has a mask: that, and where the two belong."""
    given, paths = reading.use("label"), layouts.below_top(pictures_in(tree))
    names = {picture: _take_apart(path, given) for picture, path in paths.items()}
    masks = {picture: name for picture, name in names.items() if name.is_mask}
    if not 0 < len(masks) < len(names):
        raise InputError(
            f"{origin} needs images and a folder of their masks, such as images/7.jpg and "
            f"masks/7.png; if the masks' folder has another name, give it as {reading.place}.label"
        )
    by_stem, pairs = dict[str, list[str]](), dict[str, tuple[str, _Name]]()
    for picture in (picture for picture in names if picture not in masks):
        by_stem.setdefault(names[picture].stem, []).append(picture)
    for mask, name in masks.items():
        found = by_stem.get(name.stem, [])
        found = [k for k in found if name.split in (None, names[k].split or name.split)]
        found = [k for k in found if names[k].folders == name.folders] or found
        if len(found) != 1:
            fault = f"fits both {found[0]} and {found[1]}" if found else "has no image of its name"
            raise InputError(f"{tree[mask]} {fault}; name each mask as its image, or remove it")
        if (image := found[0]) in pairs:
            raise InputError(
                f"{tree[image]} has the masks {pairs[image][0]} and {mask}; keep one, "
                f"or name one folder of masks as {reading.place}.label"
            )
        own = names[image]
        pairs[image] = mask, _Name(False, own.split or name.split, own.folders, own.stem)
    if alone := sorted(names.keys() - masks.keys() - pairs.keys()):
        reading.note(f"{len(alone):,} image(s) have no mask, and are skipped: {some(alone, 3)}")
    if tables := [name for name in tree if suffix_of(name) in TABLES and not PROSE.search(name)]:
        reading.note(f"not read, as splits and clients come from the folders: {some(tables, 3)}")
    image, (mask, _) = min(pairs.items())
    reading.note(f"each image has a mask file, as {paths[image]} has {paths[mask]}")
    return dict(sorted(pairs.items()))


def _take_apart(path: str, given: object) -> _Name:
    *steps, stem = posixpath.splitext(path)[0].split("/")
    is_mask, split, folders = False, None, []
    for step in steps:
        rest, named = take_split(step)
        split, usual = named or split, re.fullmatch(_MASKS, key(rest))
        if usual if given is None else key(given) in (key(step), key(rest)):
            is_mask = True
        elif usual or not _IMAGES.fullmatch(key(rest)):
            folders.append(rest)
    if (marked := _STEM_ENDS.fullmatch(stem := key(stem))) and (is_mask or given is None):
        is_mask, stem = True, marked[1]
    return _Name(is_mask, split, tuple(folders), stem)


def _note_turned(pairs: list[tuple[File, File]], reading: Reading) -> None:
    """Some drawing tools follow a camera's tag and others do not, and no size need tell which."""

    def tag(file: File) -> int:
        with opened(file) as picture:
            return orientation(picture)

    if turned := [image.name for image, mask in pairs if 1 != tag(image) != tag(mask)]:
        reading.note(
            f"{len(turned):,} image(s) are turned upright by their EXIF tag, and their masks are "
            f"taken to be upright already; if they are not, remove the tags: {some(turned, 3)}"
        )


def _plan_values(files: list[File], reading: Reading) -> Callable[[Image.Image], np.ndarray]:
    """One way for all the files, so that a value means the same in each."""
    modes, grey, lossy, palette = set[str](), True, False, set[tuple[int, ...]]()
    has_empty, starts_black = False, True
    for file in files:
        with opened(file) as mask:
            if mask.format == "TIFF" and getattr(mask, "is_animated", False):
                raise InputError(f"{file} has several pages; save each mask and image on its own")
            if mask.mode == "L" and not mask.getbbox() and mask.format != "JPEG":
                has_empty = True
                continue
            modes.add(mask.mode)
            lossy |= mask.format == "JPEG"
            if mask.mode == "P":
                colours = [*(mask.getpalette() or ()), *[0] * 768]
                starts_black &= not any(colours[:3])
                used = np.unique(np.asarray(mask)).tolist()
                palette.update((k, *colours[3 * k : 3 * k + 3]) for k in used)
            if grey and not is_grey(mask):
                pixels = np.asarray(mask.convert("RGB"))
                grey = bool((pixels == pixels[..., :1]).all())
    # An empty grey mask is black, and goes with a palette only if its 0 is black too.
    if has_empty and not starts_black:
        modes.add("L")
    if lossy and (numbered := next(filter(_holds_numbers, files), None)):
        raise InputError(
            f"{numbered} holds class numbers, and other masks are JPEG files, which can hold only "
            "black and white; save them all as PNG"
        )
    if lossy:
        reading.note("JPEG blurs a mask, so each pixel is read as dark (0) or light (255)")
        return _dark_or_light
    if modes == {"P"} and len({entry[0] for entry in palette}) == len(palette):
        return np.asarray
    if not grey and "P" in modes and modes & {"L", "I", "I;16"}:
        raise InputError(
            f"{reading.options.dataset}: some masks have a palette and others are grey, so one "
            "class would have two values; save them all in one way"
        )
    if grey:
        return lambda mask: np.asarray(mask if mask.mode[0] in "IF" else mask.convert("L"))
    reading.note("each colour of the masks is a class, numbered 65536 x red + 256 x green + blue")
    return lambda mask: np.asarray(mask.convert("RGB")) @ np.array([65536, 256, 1])


def _holds_numbers(file: File) -> bool:
    with opened(file) as mask:
        return bool(mask.format != "JPEG" and 0 < np.asarray(mask.convert("L")).max() < 64)


def _dark_or_light(mask: Image.Image) -> np.ndarray:
    levels = np.asarray(mask.convert("L"))
    if ((levels >= 64) & (levels < 192)).mean() > _MOST_GREY:
        raise ValueError("a JPEG mask must be black and white; save all the masks as PNG")
    return np.where(levels < 128, 0, 255)


def _read_mask(
    file: File, image: File, values: Callable[[Image.Image], np.ndarray], sides: tuple[int, ...]
) -> np.ndarray:
    """At the size at which the images are stored, by the nearest pixel."""
    with opened(image) as picture:
        size = upright_size(picture)
    with opened(file) as mask:
        labels = values(ImageOps.exif_transpose(mask))
    if labels.shape[::-1] != size:
        raise InputError(
            f"{file} has {labels.shape[1]}x{labels.shape[0]} pixels, and its image "
            f"{size[0]}x{size[1]}; save them at one size"
        )
    if (labels % 1).any():
        raise InputError(f"{file} has fractions, and a mask needs class numbers; round them")
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(labels.shape, sides, strict=True)
    )
    return labels[rows[:, None], columns]
