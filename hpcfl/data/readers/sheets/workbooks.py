"""Excel and OpenDocument workbooks. Formulas are read as the values that were saved with them."""

import functools
import io
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from hpcfl.data.dataset import some
from hpcfl.data.readers.sheets.headers import LINES_SEARCHED, Header, find_header
from hpcfl.data.readers.sheets.sheet import Block, Sheet
from hpcfl.data.readers.tree import File, guard, open_archive
from hpcfl.data.reading import Reading
from hpcfl.data.words import key
from hpcfl.errors import InputError
from hpcfl.options import suggest

_BLOCK_CELLS = 1 << 18


@contextmanager
def open_workbook(file: File, reading: Reading, labels: Collection[str]) -> Iterator[Sheet]:
    with guard(file, CalamineError):
        if (content := file.read()).startswith(b"PK"):
            open_archive(file)  # It refuses what expands too far.
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        page = _choose(book, file, reading, labels)
        header = find_header({"": _head(page)}, file, reading, labels)
        rows = functools.partial(_blocks, page, header, reading)
        yield header.sheet(file, rows, "row", f"the sheet {page.name}")


def _choose(book: Any, file: File, reading: Reading, labels: Collection[str]) -> Any:
    option, names = f"{reading.place}.sheet", book.sheet_names
    if (asked := reading.use("sheet")) is not None:
        found = [name for name in names if name == str(asked)]
        if not (found := found or [name for name in names if key(name) == key(asked)]):
            raise InputError(f"{option}: {file} has no sheet {asked}; {suggest(str(asked), names)}")
        return book.get_sheet_by_name(found[0])
    filled = [page for page in map(book.get_sheet_by_name, names) if page.height]
    if not filled:
        raise InputError(f"{file} is empty; fetch or save it again")
    if len(filled) == 1:
        return filled[0]
    labelled = [p for p in filled if any(key(c) in labels for row in _head(p) for c in row)]
    if len(labelled) != 1:
        listing = some([page.name for page in filled])
        raise InputError(f"{file} has the sheets {listing}; choose one with {option}")
    reading.note(f"only the sheet {labelled[0].name} is read; {option} chooses another")
    return labelled[0]


def _rows(page: Any) -> Iterator[list[str]]:
    """From the sheet's first row, and its first column that holds anything."""
    for row in page.iter_rows() if page.height else ():
        yield [str(cell).removesuffix(".0") if type(cell) is float else str(cell) for cell in row]


def _head(page: Any) -> list[list[str]]:
    return list(itertools.islice(_rows(page), LINES_SEARCHED))


def _blocks(page: Any, header: Header, reading: Reading) -> Iterator[Block]:
    rows, done, named = itertools.islice(_rows(page), header.above, None), 0, len(header.names)
    while batch := list(itertools.islice(rows, 1 + _BLOCK_CELLS // page.width)):
        columns = list(itertools.zip_longest(*batch, fillvalue=""))
        if any(map(any, columns[named:])):
            reading.note("cells to the right of the table's last column are left out")
        lines = header.above + done + 1 + np.arange(len(batch))
        yield Block(lines, [pa.array(column, pa.string()) for column in columns[:named]])
        done += len(batch)
