"""A table as its file has it, whatever the format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpcfl.data.readers.tree import File
from hpcfl.data.words import Words, plain


@dataclass(frozen=True)
class Block:
    """Some rows. Cells are text, except that Parquet's keep their types and may be null."""

    lines: np.ndarray
    """Where each row is in the file, from 1."""
    columns: list[pa.Array]

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray) -> "Block":
        return Block(self.lines[rows], [column.take(rows) for column in self.columns])

    def row(self, number: int) -> list[str]:
        cells = (column[number].as_py() for column in self.columns)
        return ["" if cell is None else str(cell) for cell in cells]


@dataclass(frozen=True)
class Sheet:
    file: File
    names: list[str]
    """Empty for a column that has none, such as one of row numbers."""
    blocks: Callable[[], Iterator[Block]]
    """From the top at each call, without blank rows and repeats of the header. None is empty."""
    has_header: bool = True
    unit: str = "line"
    form: str = ""
    """How the file was taken apart, in words."""
    all_rows: Callable[[], Iterator[Block]] | None = None
    """With the blank ones too, where the format has any."""
    separator: str = "auto"
    """A text file's, as the option names it."""

    def where(self, line: int, column: int) -> str:
        return f"{self.file}, {self.unit} {line}, column {self.names[column]}"


def as_text(cells: pa.Array) -> pa.Array:
    if pa.types.is_boolean(cells.type):  # As pandas and Excel write them to text.
        cells = pc.if_else(cells, "True", "False")
    return cells.cast(pa.string()).fill_null("")


def as_words(cells: pa.Array, tidy: Callable[[str], str] = plain) -> Words:
    coded = as_text(cells).dictionary_encode()
    distinct = np.array([tidy(word) for word in coded.dictionary.to_pylist()], str)
    return Words(distinct, coded.indices.to_numpy())


def without_filler(blocks: Iterator[Block], header: list[str] | None) -> Iterator[Block]:
    """Less the rows that are blank, or that repeat the header, as in files that were joined."""
    return filter(len, (_without_filler(block, header) for block in blocks))


def _without_filler(block: Block, header: list[str] | None) -> Block:
    blank = np.ones(len(block), bool)
    repeats = np.full(len(block), header is not None)
    for number, column in enumerate(block.columns):
        cells = pc.utf8_trim(pc.utf8_trim_whitespace(column), "\ufeff\x1a")
        blank &= pc.equal(cells, "").to_numpy(False)
        repeats &= pc.equal(cells, header[number] if header else "").to_numpy(False)
        if not (blank.any() or repeats.any()):
            return block
    return block.take(np.flatnonzero(~(blank | repeats)))
