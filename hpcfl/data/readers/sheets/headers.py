"""Find a table's header and separator in its first lines."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from hpcfl.data.dataset import some
from hpcfl.data.readers.sheets.sheet import Block, Sheet, without_filler
from hpcfl.data.readers.tree import File
from hpcfl.data.reading import Reading
from hpcfl.data.words import key
from hpcfl.errors import InputError

LINES_SEARCHED = 100
NUMBER = re.compile(r"(?i)[+\-\u2212]?[.,]?\d[\d.,']*(e[+-]?\d+)?|true|false")
_GAPS = ("", "?", "na", "nan")

Lines = list[list[str]]
"""The cells of each line."""


@dataclass(frozen=True)
class Header:
    above: int
    """The number of lines above the first row."""
    separator: str
    names: list[str]
    """Up to the last column that has one."""
    written: bool = True
    quoted: bool = True
    """Whether quotes enclose cells, and are no part of them."""

    def sheet(self, file: File, rows: Callable[[], Iterator[Block]], unit: str, form: str) -> Sheet:
        def blocks() -> Iterator[Block]:
            return without_filler(rows(), self.names if self.written else None)

        where = f"the header is {unit} {self.above}" if self.written else "there is no header"
        return Sheet(file, self.names, blocks, self.written, unit, f"{form}; {where}", rows)


def find_header(
    heads: Mapping[str, Lines], file: File, reading: Reading, labels: Collection[str]
) -> Header:
    """`heads` has the first lines as each separator splits them, from the likeliest on."""
    whole, heads = heads, {k: list(map(_trimmed, lines)) for k, lines in heads.items()}
    if not any(any(lines) for lines in heads.values()):
        raise InputError(f"{file} is empty; fetch or save it again")
    asked = reading.use("header")
    if labels and asked is not False:
        header = _line_with(labels, heads, file, reading)
    else:
        header = _first_line(heads, asked)
        # The first rows may end in empty cells, and so look like titles.
        start, lines = header.above, whole[header.separator]
        while (
            not header.written
            and header.separator
            and start
            and len(lines[start - 1]) == len(header.names) > 1
            and not _is_comment(lines[start - 1][0], reading)
        ):
            start -= 1
        header = replace(header, above=start)
        if asked == "auto" and not header.written:
            reading.note(
                f"{_file_name(file)} has no header, it seems; {reading.place}.header says so"
            )
    lines = heads[header.separator]
    if titles := [cells for cells in lines[: header.above - header.written] if cells]:
        title = " ".join(titles[0])[:40]
        reading.note(f"{len(titles)} line(s) above the table are passed over, from {title!r} on")
    if (
        header.written
        and header.separator == " "
        and _has_row_names(header, whole[header.separator])
    ):
        reading.note("the rows have one cell more than the header, which is taken for their number")
        return replace(header, names=["", *header.names])
    return header


def _is_comment(cell: str, reading: Reading) -> bool:
    """A text may start with a hashtag."""
    return cell.startswith("# " if reading.corpus else "#")


def _file_name(file: File) -> str:
    return file.name.rpartition("/")[2]


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip().strip("\ufeff\x1a") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _names(cells: list[str]) -> list[str]:
    """numpy's `savetxt` puts `#` before the header."""
    return [cell.lstrip("#\ufeff").strip() for cell in cells]


def _line_with(
    labels: Collection[str], heads: Mapping[str, Lines], file: File, reading: Reading
) -> Header:
    """The first of the widest lines that name a label column, since a title may name one too."""
    found, fewest = [], 1 if reading.only_text else 2
    for separator, lines in heads.items():
        for number, cells in enumerate(lines, start=1):
            names = _names(cells[1:] if separator == " " and cells[:1] == ["#"] else cells)
            if sum(map(bool, names)) >= fewest and not set(labels).isdisjoint(map(key, names)):
                rank = (separator == " ", -sum(map(bool, names[1:])), number)
                found.append((rank, Header(number, separator, names)))
    # Prose may hold a word such as `class` between two commas, but hardly both names.
    if reading.corpus and reading.text:
        found = [one for one in found if key(reading.text) in map(key, one[1].names)] or found
    # A row may name it too, and is wider than a header with nameless columns.
    found.sort(key=lambda entry: entry[0])
    top = min((rank[::2] for rank, _ in found), default=None)
    for rank, header in found:
        lines = heads[header.separator]
        if any(
            sum(map(bool, other.names)) > sum(map(bool, header.names))
            and other.separator == header.separator
            for _, other in found
        ):
            reading.corrections.append("a row that names the label was taken for the header")
        if not _is_a_row(lines[header.above - 1], lines[header.above :], labels):
            return header
        if rank[::2] == top:
            if _is_header_after_all(header, lines, file, reading):
                return header
            break
    first, place = _first_line(heads, "auto"), reading.place
    if reading.only_text:
        raise InputError(
            f"{file} has no header with a column called {reading.text}; its columns seem to be "
            f"{some(list(filter(None, first.names)), 20)}. Name one as {place}.text, or set "
            f"{place}.header = false and give the column's number"
        )
    if found or (reading.options.header == "auto" and not first.written and len(first.names) > 1):
        raise InputError(
            f"{file} seems to have no header. If so, set {place}.header = false, and set "
            f"{place}.label to the number of the labels' column, from 1 to {len(first.names)}. "
            f"If it has one, set {place}.header = true"
        )
    if len(first.names) == 1:
        raise InputError(
            f"{file} seems to have one column, and a table needs labels and features; set "
            f"{place}.separator, or move the file away if it is no part of the data"
        )
    raise InputError(
        f"{file} has no header with a column called {reading.options.label or 'label'}; its "
        f"columns seem to be {some(list(filter(None, first.names)), 20)}. Name the labels' column "
        f"as {place}.label, or set {place}.header = false if that line is a row"
    )


def _is_a_row(cells: list[str], below: Lines, labels: Collection[str]) -> bool:
    """Whether a line may name a label column by chance, as a row does that holds a 5 or a `y`."""
    column = next(k for k, name in enumerate(_names(cells)) if key(name) in labels)
    by_chance = NUMBER.fullmatch(cells[column]) or column in _recurring(cells, below)
    return bool(by_chance) and not _stands_out(cells, below)


def _recurring(cells: list[str], below: Lines) -> set[int]:
    """The columns in which a later row has the same cell."""
    rows = (enumerate(zip(cells, line, strict=False)) for line in below if line != cells)
    return {column for row in rows for column, (cell, other) in row if cell and cell == other}


def _is_header_after_all(header: Header, lines: Lines, file: File, reading: Reading) -> bool:
    """Columns may be named by numbers, such as years or wavelengths."""
    if reading.options.header is True:
        return True
    cells, above = lines[header.above - 1], lines[: header.above - 1]
    words = [k for k in _recurring(cells, lines[header.above :]) if not NUMBER.fullmatch(cells[k])]
    first = len(cells) == 2 or all(len(line) < len(cells) for line in above)
    if isinstance(reading.options.label, int) or len(words) > 1 or not first:
        return False
    reading.note(
        f"line {header.above} of {_file_name(file)} is taken for the header, though it looks "
        f"like a row; set {reading.place}.header to true or false"
    )
    return True


def _stands_out(cells: list[str], below: Lines) -> bool:
    """Whether a line has words above numbers, or counts its columns off as pandas does."""
    counts = [int(cell) for cell in cells if cell.isascii() and cell.isdigit() and len(cell) < 9]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    if len(counts) == numbers > 1 and counts == list(range(counts[0], counts[0] + numbers)):
        # Rows of small whole numbers count off by chance.
        rows = (line for line in below if line and line != cells)
        if counts[0] > 1000 or (counts[0] < 2 and (numbers > 5 or not all(map(_are_counts, rows)))):
            return True
    for column, cell in enumerate(cells):
        if cell.lower() not in _GAPS and not NUMBER.fullmatch(cell):
            under = [line[column] for line in below if len(line) > column and line != cells]
            filled = [value for value in under if value.lower() not in _GAPS]
            if filled and all(map(NUMBER.fullmatch, filled)):
                return True
    return False


def _are_counts(cells: list[str]) -> bool:
    return all(cell.isdigit() and len(cell) == 1 for cell in cells if NUMBER.fullmatch(cell))


def _first_line(heads: Mapping[str, Lines], asked: bool | str) -> Header:
    """By the separator that splits most lines, and from the first line that it splits."""

    def splits(separator: str) -> tuple[bool, float]:
        rows = [cells for cells in heads[separator] if cells and not cells[0].startswith("#")]
        share = sum(len(cells) > 1 for cells in rows) / max(1, len(rows))
        return share > 0.5 and separator != " ", share if share > 0.5 else 0

    separator = max(heads, key=splits)
    lines, wide = heads[separator], bool(splits(separator)[1])
    rows = (k for k, cells in enumerate(lines) if len(cells) > wide and cells[0][:1] != "#")
    start = next(rows, 0)
    cells, below = lines[start], lines[start + 1 :]
    if asked == "auto":
        numbers = any(map(NUMBER.fullmatch, cells))
        asked = _stands_out(cells, below) or not (numbers or _recurring(cells, below))
    if asked:
        return Header(start + 1, separator, _names(cells))
    widths = Counter(len(cells) for cells in lines[start:] if cells and cells[0][:1] != "#")
    # A row that ends in empty cells looks narrow here, and a damaged one wide.
    width = max((k for k, count in widths.items() if count > 1), default=max(widths, default=1))
    return Header(start, separator, [str(k + 1) for k in range(width)], written=False)


def _has_row_names(header: Header, lines: Lines) -> bool:
    """R's `write.table` numbers the rows, and gives that column no cell in the header."""
    width, rows = len(header.names), [cells for cells in lines[header.above :] if any(cells)]
    numbered = [(len(cells) - 1, cells[0]) for cells in rows]
    expected = [(width, str(k + 1)) for k in range(len(rows))]
    return (
        len(lines[header.above - 1]) == width
        and len(rows) > 1
        and numbered == expected
        and any(cells[-1] for cells in rows)
    )
