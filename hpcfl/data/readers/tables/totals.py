"""Spreadsheets often end in a row of totals, which is no sample."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpcfl.data.readers.sheets.sheet import Block, Sheet, as_text
from hpcfl.data.readers.tables.numbers import number
from hpcfl.data.reading import Reading

_TOTAL = re.compile(r"(?i) *((grand |sub)?total[se]?|sum|summe|gesamt)( *\(.*\))?[ :]*")
_SUMMARY = re.compile(r"(?i) *(mean|average|median|min|max|std|sd|count)[ :]*")
_LAST_ROWS = 5


def without_totals(sheet: Sheet, label: int | None, reading: Reading) -> Iterator[Block]:
    """Less such a row near the end, and the means and footnotes around it."""
    recent, whole = list[Block](), True
    for block in sheet.blocks():
        yield from recent[:-1]
        recent, whole = [*recent[-1:], block], len(recent) < 2
    if not recent:
        return
    columns = zip(*(block.columns for block in recent), strict=True)
    end = Block(np.concatenate([b.lines for b in recent]), list(map(pa.concat_arrays, columns)))
    for row, slot in sorted(_marked(end)):
        cells, start = end.row(row), row
        while start and _SUMMARY.fullmatch(end.row(start - 1)[slot]):
            start -= 1
        word, unlabelled = cells[slot].strip(" :"), label is not None and not cells[label].strip()
        last = row == len(end) - 1 and (slot == label or unlabelled)
        if last or _has_sum(end, row, start, whole):
            others = f", with {len(end) - start - 1} next to it" * (start < len(end) - 1)
            reading.note(f"the row marked {word} is left out{others}")
            reading.corrections.append(f"the row marked {word} was a sample")
            end = end.take(np.arange(start))
            break
        reading.note(f"a row near the end is marked {word}, and is kept; remove it if it is a sum")
    if len(end):
        yield end


def _marked(block: Block) -> Iterator[tuple[int, int]]:
    """(row, column) of each such word among the last rows, unless it is a value of other rows."""
    start = max(0, len(block) - _LAST_ROWS)
    for slot, cells in enumerate(block.columns):
        if cells.type in (pa.string(), pa.large_string()):
            for row, cell in enumerate(cells[start:].to_pylist(), start):
                if cell and _TOTAL.fullmatch(cell) and pc.sum(pc.equal(cells, cell)).as_py() == 1:
                    yield row, slot


def _has_sum(block: Block, row: int, above: int, whole: bool) -> bool:
    """Whether one of its numbers is that of the first rows, or more if the table began earlier."""
    for cells in (cells for cells in block.columns if not pa.types.is_nested(cells.type)):
        text = as_text(cells[: row + 1]).to_pylist()
        for mark in ".,":
            if abs(value := number(text[row], mark)) > 1:
                total = np.nansum([number(cell, mark) for cell in text[:above]])
                if abs(value - total) < 0.005 * abs(total) or (not whole and value > total > 0):
                    return True
    return False
