"""Files of rows and columns: delimited text, Parquet and workbooks. Nothing here gives a column
a meaning."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from hpcfl.data.readers.conventions import PARQUET, WORKBOOKS, suffix_of
from hpcfl.data.readers.sheets.delimited import open_delimited
from hpcfl.data.readers.sheets.parquet import open_parquet
from hpcfl.data.readers.sheets.sheet import Sheet
from hpcfl.data.readers.sheets.workbooks import open_workbook
from hpcfl.data.readers.tree import File
from hpcfl.data.reading import Reading


@contextmanager
def open_sheet(file: File, reading: Reading, labels: Collection[str] = ()) -> Iterator[Sheet]:
    """The header is a line that has one of `labels`, which are keys of names.

    Without any, the first line is the header unless it looks like the lines below it.
    """
    suffix = suffix_of(file.name)
    opener = open_parquet if suffix in PARQUET else open_delimited
    with (open_workbook if suffix in WORKBOOKS else opener)(file, reading, labels) as sheet:
        yield sheet
