"""Labels of which a sample may have any number, as 0 or 1 for each class."""

import itertools
import re

import numpy as np

from hpcfl.data.dataset import Dataset
from hpcfl.data.listed_names import is_list, names_in
from hpcfl.data.reading import Reading
from hpcfl.data.splits import Part
from hpcfl.data.spool import Rows, blocks, spans
from hpcfl.data.words import Words, naturally, near_twins, whole_number
from hpcfl.errors import InputError

_SEPARATORS = "|;,"
_MOST_CLASSES = 100_000
_MARKS = {"0": 0, "false": 0, "1": 1, "true": 1}
_NO_CLASS = ("na", "nan", "none", "null", "-")
_NUMBER = re.compile(r"-?\d+(\.\d*)?(e-\d+)?")


class LabelSets:
    """From an array [samples, classes], or from a column in which each cell lists some names."""

    def __init__(self, dataset: Dataset, reading: Reading) -> None:
        self._dataset, self._reading = dataset, reading
        self._listed: dict[str, tuple[np.ndarray, list[list[int]]]] = {}
        """For each split: which of its different cells each row has, and the classes in each."""
        self._named = False
        """Whether the classes are the names that occur, and not columns."""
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
        cells = {split: list(map(_as_text, own.distinct)) for split, own in columns.items()}
        separator = self._separator([cell for own in cells.values() for cell in own])
        try:
            named = {k: [names_in(cell, separator) for cell in own] for k, own in cells.items()}
        except ValueError as error:
            raise InputError(f"{origin}: {error}") from None
        lists = [names for own in named.values() for names in own if names]
        if count := self._count_marks(lists):
            for split, own in named.items():
                ticked = [[k for k, mark in enumerate(ms) if _MARKS[mark.lower()]] for ms in own]
                self._listed[split] = columns[split].codes, ticked
            return [*range(count)]
        every = {name for names in lists for name in names}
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
        if doubtful := [name for name in classes if name.lower() in _NO_CLASS]:
            reading.note(f"{doubtful[0]!r} is a class; for a sample of none, leave the cell empty")
        places = {name: place for place, name in enumerate(classes)}
        for split, own in named.items():
            self._listed[split] = columns[split].codes, [[places[n] for n in ns] for ns in own]
        self._named, numbers = True, list(map(whole_number, classes))
        return [*classes] if None in numbers else [*numbers]

    def _count_marks(self, lists: list[list[str]]) -> int:
        """The number of classes if the cells are like `[1, 0, 1]`, and 0 if they name classes."""
        odd = sorted({name.lower() for names in lists for name in names} - _MARKS.keys())
        if not lists or not all(name in _NO_CLASS or _NUMBER.fullmatch(name) for name in odd):
            return 0
        origin, counts = self._dataset.origin, set(map(len, lists))
        repeats = any(len(set(names)) < len(names) for names in lists)
        if len(counts) == 1 and (count := max(counts)) > 1:
            if not odd:
                self._reading.note(f"each cell of labels has 0 or 1 for each of {count:,} classes")
                return count
            if repeats or all(name in _NO_CLASS or float(name) < 1 for name in odd):
                raise InputError(
                    f"{origin}: each cell of labels seems to have a value for each of {count:,} "
                    f"classes, and one is {odd[0]}; make each 0 or 1, or list the classes' names"
                )
        elif repeats and not odd:
            raise InputError(
                f"{origin}: the labels are lists of 0 and 1, from {min(counts)} to "
                f"{max(counts)} long; give each sample one for each class"
            )
        return 0

    def _separator(self, cells: list[str]) -> str:
        reading, option = self._reading, f"{self._reading.place}.label_separator"
        if (given := reading.use("label_separator")) is not None:
            return str(given)
        bare = [cell for cell in cells if cell and not is_list(cell, quoted=True)]
        found = [mark for mark in _SEPARATORS if any(mark in cell for cell in bare)]
        found = found or [mark for mark in "\n\t" if any(mark in c for c in bare if not is_list(c))]
        if found in ([], [","]) and any(map(is_list, cells)):
            return ","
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

    def seen(self, part: Part) -> np.ndarray:
        """For each class, whether a sample has it."""
        seen = np.zeros(len(self.classes), bool)
        for span in spans(len(part.rows), 8 * len(seen)):
            seen |= self.take(part.split, part.rows[span]).any(0)
        return seen

    def keep(self, wanted: np.ndarray) -> None:
        """Drop the other classes, unless each has a column."""
        if self._named:
            places = (wanted.cumsum() - 1).tolist()
            self.classes = list(itertools.compress(self.classes, wanted))
            for _, members in self._listed.values():
                members[:] = [[places[k] for k in own if wanted[k]] for own in members]


def _as_text(cell: str | bytes) -> str:
    return (cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell).strip()
