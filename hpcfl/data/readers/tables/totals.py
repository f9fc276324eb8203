"""Spreadsheets often end in a row of totals, which is no sample."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpcfl.data.readers.sheets.sheet import Block, Sheet
from hpcfl.data.reading import Reading

_TOTALS = ("total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "totale")


def without_totals(sheet: Sheet, reading: Reading) -> Iterator[Block]:
    """Less the last row, if it has such a word where the rows before it have none."""
    recent: list[Block] = []
    for block in sheet.blocks():
        yield from recent[-1:]
        recent = [*recent[-1:], block]
    if not recent:
        return
    last = recent[-1]
    for slot, cells in enumerate(last.columns):
        if cells.type not in (pa.string(), pa.large_string()):
            continue
        word = (cells[-1].as_py() or "").strip(" :")
        if word.lower() not in _TOTALS:
            continue
        if sum(pc.sum(pc.equal(b.columns[slot], cells[-1])).as_py() or 0 for b in recent) == 1:
            reading.note(f"the last row is marked {word}, and is left out")
            reading.corrections.append(f"the row marked {word} was a sample")
            last = last.take(np.arange(len(last) - 1))
            break
    if len(last):
        yield last
