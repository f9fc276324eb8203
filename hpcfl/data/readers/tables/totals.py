"""Spreadsheets often end in a row of totals, which is no sample."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpcfl.data.readers.sheets.sheet import Block, Sheet, as_text
from hpcfl.data.readers.tables.numbers import number, plain_numbers
from hpcfl.data.reading import Reading

_TOTALS = ("total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "totale")
_LAST_ROWS = 5


def without_totals(sheet: Sheet, label: int | None, reading: Reading) -> Iterator[Block]:
    """Less such a row near the end, and the means and footnotes below it."""
    recent: list[Block] = []
    for block in sheet.blocks():
        yield from recent[:-1]
        recent = [*recent[-1:], block]
    if not recent:
        return
    columns = zip(*(block.columns for block in recent), strict=True)
    end = Block(np.concatenate([b.lines for b in recent]), list(map(pa.concat_arrays, columns)))
    for row, slot in sorted(_marked(end)):
        word = end.row(row)[slot].strip(" :")
        if _is_larger(end, row) or (row == len(end) - 1 and (slot == label or "" in end.row(row))):
            below = f", with the {len(end) - row - 1} below it" * (row < len(end) - 1)
            reading.note(f"the row marked {word} is left out{below}")
            reading.corrections.append(f"the row marked {word} was a sample")
            end = end.take(np.arange(row))
            break
        reading.note(
            f"a row near the end is marked {word}, and is kept; remove it if it is a total"
        )
    if len(end):
        yield end


def _marked(block: Block) -> Iterator[tuple[int, int]]:
    """(row, column) of each such word among the last rows, unless it is a value of other rows."""
    start = max(0, len(block) - _LAST_ROWS)
    for slot, cells in enumerate(block.columns):
        if cells.type in (pa.string(), pa.large_string()):
            for row, cell in enumerate(cells[start:].to_pylist(), start):
                marked = cell and cell.strip(" :").lower() in _TOTALS
                if marked and pc.sum(pc.equal(cells, cell)).as_py() == 1:
                    yield row, slot


def _is_larger(block: Block, row: int) -> bool:
    """Whether one of its numbers is far beyond those above it, as a sum would be."""
    for cells in (cells for cells in block.columns if not pa.types.is_nested(cells.type)):
        text = as_text(cells[: row + 1])
        for mark in ".,":
            above = np.nan_to_num(plain_numbers(text[:row], mark, likely=False))
            if above.any() and abs(number(text[row].as_py(), mark)) > 2 * abs(above).max():
                return True
    return False
