"""Load the tables that have a column of images' names."""

import itertools
import posixpath
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.json

from hpcfl.data.readers.conventions import suffix_of, without_suffix
from hpcfl.data.readers.images.columns import ignored, wanted
from hpcfl.data.readers.images.index import ImageIndex
from hpcfl.data.readers.images.lists import ENTRY, is_filler
from hpcfl.data.readers.images.names import named_split, steps_of
from hpcfl.data.readers.images.search import is_named_for_labels, may_name_images
from hpcfl.data.readers.pictures import SUFFIXES
from hpcfl.data.readers.sheets import open_sheet
from hpcfl.data.readers.sheets.sheet import Block, Sheet, as_text
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, Tree, guard
from hpcfl.data.reading import Reading
from hpcfl.data.words import key, plain
from hpcfl.errors import InputError

_IMAGE_COLUMN = re.compile(
    r"((image|img|file|photo|picture)_?)?(id|name|path|file)?s?|fname|id_code"
)
_HEADER_WORDS = ("id", "image", "image_id", "image_name", "filename", "file_name", "path")
_NUMBER = re.compile(r"[-+\d.,e]*")
_ROLES = ("label", "client", "domain", "split")
_MOST_COLUMNS = 300
"""Later ones are pixels or features, and are kept only if they have a role."""


@dataclass
class ImageTable:
    path: str
    sheet: Sheet
    """Closed by now."""
    lines: np.ndarray
    columns: dict[int, pa.ChunkedArray]
    split: str | None
    """The one that the file or its folder is named for."""
    images: int = -1
    """The column that names them."""

    def cells(self, column: int) -> list[str]:
        return [plain(cell) for cell in self.columns[column].to_pylist()]

    def where(self, row: int) -> str:
        return f"{self.sheet.file}, {self.sheet.unit} {self.lines[row]}"


def load_tables(
    tree: Tree, paths: list[str], index: ImageIndex, reading: Reading, optional: bool
) -> list[ImageTable]:
    """A file that cannot be parsed is passed over, unless it seems to hold labels.

    They are `optional` where the folders can give the labels.
    """
    loaded = []
    for path in paths:
        likely = is_named_for_labels(path) or may_name_images(tree[path], index)
        if suffix_of(path) == ".txt" and not likely:
            continue
        # What is guessed about a file matters only if the file is used.
        trial = reading.aside()
        try:
            if table := _load(path, tree[path], index, trial):
                table.images = _image_column(table, index, reading)
                loaded.append((table, trial))
        except InputError as error:
            if optional:
                reading.note(f"the folders are taken for the classes; passed over: {error}")
            elif likely:
                raise
            else:
                reading.note(f"{path} is passed over, as it cannot be read as a table")
    known = {
        tuple(t.sheet.names): t.images for t, _ in loaded if t.images >= 0 and t.sheet.has_header
    }
    for table, trial in loaded:
        if table.images < 0:  # With the header of another, it is of images that are all absent.
            table.images = known.get(tuple(table.sheet.names), -1)
        if table.images >= 0:
            reading.used.update(trial.used)
            for note in trial.notes:
                reading.note(note)
    tables, label = [table for table, _ in loaded if table.images >= 0], reading.options.label
    for table, _ in loaded if label is not None and not (tables or optional) else ():
        if key(label) in map(key, table.sheet.names):
            raise InputError(
                f"{table.sheet.file} has the column {label}, but none that names the images, "
                f"such as {index.pictures[0]}; add a column of their file names"
            )
    return tables


def _load(path: str, file: File, index: ImageIndex, reading: Reading) -> ImageTable | None:
    roles = {name for role in _ROLES for name in wanted(role, reading)}
    with _open(file, index, reading) as sheet:
        blocks = sheet.blocks()
        if (first := next(blocks, None)) is None:
            return None
        kept: dict[int, list[pa.Array]] = {
            k: []
            for k, name in enumerate(sheet.names)
            if (k < _MOST_COLUMNS or key(name) in roles) and is_simple(first.columns[k].type)
        }
        if not any(_may_be_names(sheet.names[k], first.columns[k]) for k in kept):
            return None
        lines = []
        for block in itertools.chain([first], blocks):
            lines.append(block.lines)
            for k, chunks in kept.items():
                chunks.append(as_text(block.columns[k]))
    steps = [
        *steps_of(posixpath.dirname(path))[index.top :],
        without_suffix(posixpath.basename(path)),
    ]
    split = next(filter(None, map(named_split, reversed(steps))), None)
    columns = {k: pa.chunked_array(chunks) for k, chunks in kept.items()}
    return ImageTable(path, sheet, np.concatenate(lines), columns, split)


def is_simple(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or kind in (pa.binary(), pa.large_binary()))


def _open(file: File, index: ImageIndex, reading: Reading) -> AbstractContextManager[Sheet]:
    """Whatever it looks like, a line that names an image is no header."""
    if suffix_of(file.name) == ".jsonl":
        return nullcontext(_json_lines(file))
    if suffix_of(file.name) == ".txt" and (sheet := _list(file)):
        reading.use("header")
        return nullcontext(sheet)

    def told(header: bool) -> Reading:
        return replace(reading, options=reading.options.model_copy(update={"header": header}))

    if (asked := reading.options.header) is False:
        return open_sheet(file, reading)
    labels, trial = [*wanted("label", reading), *_HEADER_WORDS], told(True).aside()
    for words in (labels, []):
        try:
            with open_sheet(file, trial, words) as sheet:
                names = sheet.names
            break
        except InputError:
            if not words:
                raise
    cells = (name for name in names if name and not _IMAGE_COLUMN.fullmatch(key(name)))
    if asked == "auto" and any(c.lower().endswith(SUFFIXES) or index.anywhere(c) for c in cells):
        return open_sheet(file, told(False))
    return open_sheet(file, told(True), words)


def _list(file: File) -> Sheet | None:
    """Lines of `path label`. They are not cut at every space, since a path may have some."""
    numbers, entries = [], []
    with open_text(file) as text:
        for number, line in enumerate(map(str.strip, text), start=1):
            if not is_filler(line):
                if not (entry := ENTRY.fullmatch(line)) or re.search("[\t,;]", entry[1]):
                    return None
                numbers.append(number)
                entries.append(entry.groups())
    block = Block(np.array(numbers), [pa.array(cells) for cells in zip(*entries, strict=True)])
    return Sheet(file, ["1", "2"], lambda: iter([block]), has_header=False) if entries else None


def _json_lines(file: File) -> Sheet:
    """Hugging Face's `metadata.jsonl`."""
    with guard(file, pa.ArrowException), file.open() as stream:
        table = pyarrow.json.read_json(stream, pyarrow.json.ReadOptions(use_threads=False))
    block = Block(1 + np.arange(len(table)), [column.combine_chunks() for column in table.columns])
    return Sheet(file, table.column_names, lambda: iter([block]), unit="row")


def _may_be_names(name: str, cells: pa.Array) -> bool:
    """Numbers that recur, such as pixels and labels, fit images called `1.png` by chance."""
    distinct = as_text(cells[:2000]).unique().to_pylist()
    if name and _IMAGE_COLUMN.fullmatch(key(name)):
        return True
    return len(distinct) > 0.9 * len(cells[:2000]) or not all(map(_NUMBER.fullmatch, distinct))


def _image_column(table: ImageTable, index: ImageIndex, reading: Reading) -> int:
    """The one that names the most images, or -1. Bare numbers are the weakest evidence."""
    folder, names = posixpath.dirname(table.path), table.sheet.names
    others = ignored(reading).union(*(wanted(role, reading) for role in ("label", "split")))
    ranks: dict[int, tuple[bool, bool, bool, int]] = {}
    for column, cells in table.columns.items():
        name = key(names[column])
        if name in others or not _may_be_names(name, cells.chunk(0)):
            continue
        distinct = [plain(cell) for cell in cells.unique().to_pylist()]
        fitting = [cell for cell in distinct if cell and index.anywhere(cell, folder)]
        usual = bool(name and _IMAGE_COLUMN.fullmatch(name))
        words = not all(map(_NUMBER.fullmatch, fitting))
        if len(fitting) > (0 if usual or words else len(cells) / 2):
            most = len(fitting) > len(cells) / 2
            named = bool(name) and not name.startswith("unnamed:")
            ranks[column] = (words and most, usual, named, len(fitting))
    if not ranks:
        return -1
    best, *rivals = (column for column, rank in ranks.items() if rank == max(ranks.values()))
    for rival in rivals:
        pairs = zip(table.cells(best), table.cells(rival), strict=True)
        fits = ((index.anywhere(a, folder), index.anywhere(b, folder)) for a, b in pairs)
        if any(a != b and set(a).isdisjoint(b) for a, b in fits):
            raise InputError(
                f"{table.sheet.file}: the columns {names[best]} and {names[rival]} both name "
                f"images; leave one out with {reading.place}.ignore"
            )
    # Of a file's name and its path, the path fits fewer images.
    return min(
        [best, *rivals], key=lambda k: sum(len(index.anywhere(c, folder)) for c in table.cells(k))
    )
