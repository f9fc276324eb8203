"""A table's labels, where a sample may have any number of them."""

import json

import numpy as np
import pyarrow as pa

from hpcfl.data.readers.sheets.sheet import Block, Sheet, as_words
from hpcfl.data.readers.tables.cells import Gaps
from hpcfl.data.readers.tables.numbers import number
from hpcfl.data.reading import Reading
from hpcfl.data.words import Words
from hpcfl.errors import InputError

_MARKS = {"false": 0, "no": 0, "true": 1, "yes": 1}
_GAPS = ("nan", "#n/a", "n/a", "null", "?")
"""A blank cell of names is no gap, but a sample of no class."""


def read_sets(
    sheet: Sheet, block: Block, slots: list[int], reading: Reading
) -> tuple[Words | np.ndarray, np.ndarray]:
    """Cells of names or [rows, classes] of 0 and 1, and which rows are complete."""
    gaps, named = Gaps(reading), len(slots) == 1 and not isinstance(reading.options.label, list)
    columns = [_as_words(block.columns[slot]) for slot in slots]
    if named:
        missing = gaps.among(columns[0], _GAPS)
        y: Words | np.ndarray = Words(np.where(missing, "", columns[0].distinct), columns[0].codes)
        absent = missing[columns[0].codes, None]
    else:
        absent = np.stack([gaps.among(words)[words.codes] for words in columns], 1)
        marks = np.stack([as_marks(words) for words in columns], 1)
        if (odd := (marks < 0) & ~absent).any():
            row, k = np.argwhere(odd)[0]
            raise InputError(
                f"{sheet.where(block.lines[row], slots[k])}: needs 0 or 1, got "
                f"{str(columns[k].distinct[columns[k].codes[row]])!r}; mend it, or add it to "
                f"{reading.place}.missing_values"
            )
        y = (marks > 0).astype(np.uint8)
    if gaps.refused and absent.any():
        row, k = np.argwhere(absent)[0]
        raise InputError(
            f"{sheet.where(block.lines[row], slots[k])}: the label is missing; fill it, "
            f'or set {reading.place}.missing = "drop"'
        )
    return y, absent.sum(1) == 0


def as_marks(words: Words) -> np.ndarray:
    """0 or 1 for each row, or else -1."""
    cells = (word.lower().replace(",", ".") for word in words.distinct.tolist())
    values = [_MARKS.get(cell, number(cell, ".")) for cell in cells]
    return np.array([value if value in (0, 1) else -1 for value in values], np.int8)[words.codes]


def _as_words(cells: pa.Array) -> Words:
    """Parquet's lists are written out, as they would be in a text file."""
    if pa.types.is_nested(cells.type):
        lists = cells.to_pylist()
        cells = pa.array([json.dumps(one, ensure_ascii=False, default=str) for one in lists])
    return as_words(cells, str.strip)  # Tabs and line breaks may separate names.
