"""Labels with a class for each pixel."""

import numpy as np
from PIL import Image

from hpcfl.data.dataset import IGNORED, Dataset, some
from hpcfl.data.reading import Reading
from hpcfl.data.splits import Part
from hpcfl.data.spool import blocks, row_bytes, spans
from hpcfl.errors import InputError

_MOST_CLASSES, _MANY_CLASSES = 10_000, 64
_OFTEN_IGNORED = (255, -1)


class Masks:
    """The classes are the values that occur, in order, less those that the task ignores."""

    def __init__(self, dataset: Dataset, reading: Reading, sides: tuple[int, ...] | None) -> None:
        """`sides` are the images', if the samples are images."""
        if sides is None:
            raise InputError(
                f"{reading.place}: masks belong to images, and {dataset.origin} seems to hold "
                f"none; if it does, set {reading.place}.images = true"
            )
        self._dataset, self._reading, self._sides = dataset, reading, sides
        found = {value for split in dataset.splits for value in self._values(split)}
        ignore = reading.labels.ignore
        self.classes: list[object] = [*sorted(found - {IGNORED, *ignore})]
        self._known = np.array(self.classes, np.int64)
        if not self.classes:
            raise InputError(f"task.ignore: no other label is in {dataset.origin}; remove it")
        if absent := sorted({*ignore} - found):
            reading.note(f"no pixel has the label {some(absent)}, which task.ignore names")
        odd = [value for value in _OFTEN_IGNORED if value in self.classes]
        if len(found) > _MANY_CLASSES:
            reading.note(
                f"the masks have {len(self.classes):,} values, and each is a class; if their "
                "edges were smoothed, save them again without that"
            )
        elif self.classes == [0, 1, 255] and not any(map(self._has_1_and_255, dataset.splits)):
            reading.note(
                "warning: some masks have 0 and 1 and others 0 and 255, so there are three "
                "classes; if 1 and 255 mean the same, save all the masks in one way"
            )
        elif odd and len(self.classes) > 2 and not ignore:
            reading.note(f"the label {odd[0]} is a class; task.ignore = {odd[0]} leaves it out")

    def _values(self, split: str) -> set[int]:
        y, place = self._dataset.splits[split]["y"], self._dataset.where(split, "y")
        if y.shape[1:] not in (self._sides, (1, *self._sides), (*self._sides, 1)):
            raise InputError(
                f"{place} has samples of shape {y.shape[1:]}, and the task needs a class for each "
                f"pixel of an image, so {self._sides}; save the masks in that shape"
            )
        if y.dtype.kind in "US":
            raise InputError(f"{place} holds text, and a mask needs numbers; convert it")
        values = set[float]()
        for _, block in blocks(y):
            values.update(np.unique(block).tolist())
            if len(values) > _MOST_CLASSES or any(value % 1 for value in values):
                raise InputError(
                    f"{place} has fractions or over {_MOST_CLASSES:,} values, and a mask needs a "
                    "class number for each pixel; round it, and resize masks without smoothing"
                )
        return set(map(int, values))

    def _has_1_and_255(self, split: str) -> bool:
        """In one mask."""
        flat = (y.reshape(len(y), -1) for _, y in blocks(self._dataset.splits[split]["y"]))
        return any(((y == 1).any(1) & (y == 255).any(1)).any() for y in flat)

    def take(self, split: str, rows: np.ndarray, angles: np.ndarray | None = None) -> np.ndarray:
        """[samples, height, width]"""
        y = np.empty((len(rows), *self._sides), np.int16)
        for span in spans(len(rows), 16 * row_bytes(y)):
            given = self._dataset.splits[split]["y"][rows[span]].astype(np.int64)
            places = self._known.searchsorted(given).clip(max=len(self._known) - 1)
            y[span] = np.where(self._known[places] == given, places, IGNORED).reshape(y[span].shape)
        return y if angles is None else rotate_pixels(y, angles, self._sides, IGNORED)

    def seen(self, part: Part) -> np.ndarray:
        """For each class, whether a pixel has it."""
        seen = np.zeros(len(self.classes), bool)
        for span in spans(len(part.rows), 16 * self._sides[0] * self._sides[1]):
            y = self.take(part.split, part.rows[span])
            seen[y[y != IGNORED]] = True
        return seen

    def keep(self, wanted: np.ndarray) -> None:
        """Drop the other classes."""
        self._known = self._known[wanted]
        self.classes = [*self._known.tolist()]


def pixel_axis(shape: tuple[int, ...], sides: tuple[int, ...]) -> int | None:
    """Where the rows of pixels are in an array of samples, if it has a value for each pixel."""
    if len(shape) in (3, 4) and shape[-2:] == sides:
        return len(shape) - 2
    return 1 if len(shape) == 4 and shape[1:3] == sides else None


def rotate_pixels(
    values: np.ndarray, angles: np.ndarray, sides: tuple[int, ...], fill: int = 0
) -> np.ndarray:
    """As their images are turned, but to the nearest pixel."""
    axis = pixel_axis(values.shape, sides)
    assert axis is not None
    turned = np.moveaxis(values, (axis, axis + 1), (1, 2)).copy()
    places = Image.fromarray(np.arange(sides[0] * sides[1], dtype=np.int32).reshape(sides))
    for angle in np.unique(angles[angles % 360 != 0]):
        origins = np.asarray(places.rotate(angle, Image.Resampling.NEAREST, fillcolor=-1))
        own = turned[angles == angle][:, origins // sides[1], origins % sides[1]]
        own[:, origins < 0] = fill
        turned[angles == angle] = own
    return np.moveaxis(turned, (1, 2), (axis, axis + 1))
