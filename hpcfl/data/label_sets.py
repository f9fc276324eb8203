"""Labels of which a sample may have any number, as 0 or 1 for each class."""

import re

import numpy as np

from hpcfl.data.dataset import Dataset, some
from hpcfl.data.reading import Reading
from hpcfl.data.splits import Part
from hpcfl.data.spool import Rows, blocks, spans
from hpcfl.data.words import Words, naturally, near_twins, plain, whole_number
from hpcfl.errors import InputError

_SEPARATORS = "|;,"
_MOST_CLASSES = 100_000
_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|set\(()\)")
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")


class LabelSets:
    """From an array [samples, classes], or from a column in which each cell lists some names."""

    def __init__(self, dataset: Dataset, reading: Reading) -> None:
        self._dataset, self._reading = dataset, reading
        self._listed: dict[str, tuple[np.ndarray, list[list[int]]]] = {}
        """For each split: which of its different cells each row has, and the classes in each."""
        ys = {split: arrays["y"] for split, arrays in dataset.splits.items()}
        if any(y.dtype.kind in "US" for y in ys.values()):
            self.classes = self._from_names(ys)
        else:
            self.classes = self._from_columns(ys)

    def _from_columns(self, ys: dict[str, Rows]) -> list[object]:
        for split, y in ys.items():
            place = self._dataset.where(split, "y")
            if len(y.shape) != 2:
                raise InputError(
                    f"{place} has shape {y.shape}, and the task needs [samples, classes] of 0 or "
                    '1; save it so, or for one class a sample set task.name = "classification"'
                )
            for start, block in blocks(y):
                if (odd := (block != 0) & (block != 1)).any():
                    row = int(odd.any(1).argmax())
                    raise InputError(
                        f"{place}, row {start + row} (from 0), has {block[odd][0]:g}, and the task "
                        "needs 0 or 1 for each class; mend it"
                    )
        return [*(self._dataset.classes or range(y.shape[1]))]

    def _from_names(self, ys: dict[str, Rows]) -> list[object]:
        reading, origin = self._reading, self._dataset.origin
        if any(y.shape[1:] not in ((), (1,)) for y in ys.values()):
            raise InputError(f"{origin}: y holds text, so it needs one cell a sample; join them")
        columns = {k: Words.of(y if isinstance(y, Words) else y[:].ravel()) for k, y in ys.items()}
        cells = {split: list(map(plain, own.distinct.tolist())) for split, own in columns.items()}
        separator = self._separator([cell for own in cells.values() for cell in own])
        named = {split: [_names(cell, separator) for cell in own] for split, own in cells.items()}
        every = {name for own in named.values() for names in own for name in names}
        if not 0 < len(every) <= _MOST_CLASSES:
            raise InputError(
                f"{origin}: the labels name {len(every):,} classes; check {reading.place}.label"
            )
        classes = sorted(every, key=naturally)
        if twins := near_twins(classes):
            raise InputError(
                f"{origin}: the labels {twins[0]!r} and {twins[1]!r} differ only in case or form; "
                "spell them alike if they are one class, and rename one if they are two"
            )
        places = {name: place for place, name in enumerate(classes)}
        for split, own in named.items():
            self._listed[split] = columns[split].codes, [[places[n] for n in ns] for ns in own]
        numbers = list(map(whole_number, classes))
        return [*classes] if None in numbers else [*numbers]

    def _separator(self, cells: list[str]) -> str:
        reading, option = self._reading, f"{self._reading.place}.label_separator"
        if (given := reading.use("label_separator")) is not None:
            return str(given)
        if all(_LIST.fullmatch(cell) for cell in cells if cell):
            return ","
        found = [mark for mark in _SEPARATORS if any(mark in cell for cell in cells)]
        if len(found) > 1:
            raise InputError(
                f"{option}: the labels have both {found[0]!r} and {found[1]!r}; "
                "set it to the one that stands between two names"
            )
        if found:
            reading.note(f"{found[0]!r} separates a sample's labels, it seems; {option} says so")
        else:
            reading.note(f'no sample has two labels; if spaces separate them, set {option} = " "')
        return found[0] if found else _SEPARATORS[0]

    def take(self, split: str, rows: np.ndarray, angles: np.ndarray | None = None) -> np.ndarray:
        if not self._listed:
            return self._dataset.splits[split]["y"][rows].astype(np.uint8)
        codes, members = self._listed[split]
        y = np.zeros((len(rows), len(self.classes)), np.uint8)
        for row, code in enumerate(codes[rows].tolist()):
            y[row, members[code]] = 1
        return y

    def note_absent(self, train: Part) -> None:
        seen = np.zeros(len(self.classes), bool)
        for span in spans(len(train.rows), 8 * len(seen)):
            seen |= self.take(train.split, train.rows[span]).any(0)
        if absent := [self.classes[k] for k in np.flatnonzero(~seen)]:
            self._reading.note(f"no training sample has the class {some(absent)}")


def _names(cell: str, separator: str) -> list[str]:
    """Also of a list as Python, numpy or JSON writes it."""
    if listed := _LIST.fullmatch(cell):
        cell = listed[listed.lastindex or 0]
        if quoted := _QUOTED.findall(cell):
            return [name for pair in quoted for name in map(str.strip, pair) if name]
        if re.fullmatch(r"[\d ]+", cell):
            separator = " "
    names = filter(None, map(str.strip, cell.split(separator)))
    return [name if (number := whole_number(name)) is None else str(number) for name in names]
