"""CSV and its kin. pyarrow parses the text, a few megabytes at a time."""

import csv
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hpcfl.data.readers.conventions import suffix_of
from hpcfl.data.readers.sheets.headers import LINES_SEARCHED, NUMBER, Header, Lines, find_header
from hpcfl.data.readers.sheets.sheet import Block, Sheet
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, guard
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError

CHUNK = 1 << 22
"""Characters."""
LONGEST_ROW = 1 << 24
_SEPARATORS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
_GROUPED = re.compile(r"[+\-\u2212]?[1-9]\d{0,2}(\s\d{3})+([.,]\d*)?")
_NO_SEPARATOR = "\x1f"
_END = "\x04"
"""A row of this follows each chunk. If it does not come back, the chunk ended inside quotes."""


@contextmanager
def open_delimited(file: File, reading: Reading, labels: Collection[str]) -> Iterator[Sheet]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    with guard(file, csv.Error), open_text(file) as text:
        head = list(itertools.islice(iter(lambda: _line(text, file), ""), LINES_SEARCHED))
        heads = _splittings(head, reading)
        if _is_a_text_a_line(heads, file, reading):
            header = Header(0, _NO_SEPARATOR, ["1"], written=False, quoted=False)
            blocks = functools.partial(_blocks, text, header, 1, file, reading)
            yield header.sheet(file, blocks, "line", "a text on each line")
            return
        # A text may be the only column, and its commas then separate nothing.
        if reading.only_text and reading.options.header is not False:
            heads = {_NO_SEPARATOR: _by_rows(head, _NO_SEPARATOR)} | heads
        header = find_header(heads, file, reading, labels)
        rows = heads[header.separator][header.above :] or [[]]
        # Where every row ends in separators, pyarrow is told to expect them.
        width = max(len(header.names), int(np.median([len(cells) for cells in rows])))
        blocks = functools.partial(_blocks, text, header, width, file, reading)
        name = _SEPARATORS.get(header.separator)
        form = f"text, separated by {name}s" if name else "text in one column"
        yield replace(header.sheet(file, blocks, "line", form), separator=name or "auto")


def _is_a_text_a_line(heads: dict[str, Lines], file: File, reading: Reading) -> bool:
    """Whether the file is no table, so that its quotes, tabs and `#` belong to the texts."""
    options = reading.options
    return (
        reading.only_text
        and (reading.text, options.client) == ("1", None)
        and options.separator in ("auto", "tab")
        and reading.use("header") is False
        and suffix_of(file.name) not in (".csv", ".tsv", ".tab")
        and not any(map(_has_columns, heads.values()))
    )


def _has_columns(lines: Lines) -> bool:
    """Prose has any number of commas in a line, and tabs may only indent it."""
    rows = [cells for cells in lines if any(cells)]
    return len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and any(cells[0] for cells in rows)


def _splittings(head: list[str], reading: Reading) -> dict[str, Lines]:
    """The first lines, by each separator that they may have."""
    asked, split = reading.use("separator"), _by_rows if reading.corpus else _by_lines
    heads = {
        s: split([_evened(line, s) for line in head], s)
        for s, name in _SEPARATORS.items()
        if name == asked or (asked == "auto" and (s in "\t " or any(s in line for line in head)))
    }
    if reading.corpus and asked == "auto" and reading.options.header is False:
        del heads[" "]  # Only a header can show that spaces do more than part a text's words.
    widths = {s: {len(cells) for cells in lines if any(cells)} for s, lines in heads.items()}
    if len(widths.get(" ", ())) == 1:
        # Aligned columns may have tabs here and there, and their numbers decimal commas.
        headless = reading.options.header is False
        for s in [s for s in heads if s == "\t" or (s == "," and (headless or "," not in head[0]))]:
            glued = sum(any(map(_are_numbers, cells)) for cells in heads[s]) > len(head) / 2
            if glued or (s == "\t" and headless and len(widths[s]) > 1):
                del heads[s]
    return heads


def _by_lines(head: list[str], separator: str) -> Lines:
    return [_cells(line, separator) for line in head]


def _by_rows(head: list[str], separator: str) -> Lines:
    """The further lines of a text in quotes have no cells, whatever commas they hold."""
    lines, rows = Lines(), csv.reader(head, delimiter=separator, strict=separator == "\t")
    with suppress(csv.Error):  # A file with tabs may have no quoting.
        for cells in rows:
            lines += [cells, *[[]] * (rows.line_num - len(lines) - 1)]
    return lines + [_cells(line, separator, quoted=False) for line in head[len(lines) :]]


def _are_numbers(cell: str) -> bool:
    pieces = [cell] if _GROUPED.fullmatch(cell.strip()) else cell.split()
    return len(pieces) > 1 and all(map(NUMBER.fullmatch, pieces))


def _line(text: IO[str], file: File) -> str:
    if len(line := text.readline(LONGEST_ROW)) == LONGEST_ROW:
        raise InputError(f"{file} has a line of over {LONGEST_ROW:,} characters; is it a table?")
    return line


def _cells(line: str, separator: str, quoted: bool = True) -> list[str]:
    """For the first lines, and for those that do not have the table's width."""
    if '"' not in line or not quoted:
        return line.rstrip("\n").split(separator)
    return next(csv.reader([line], delimiter=separator), [])


def _evened(text: str, separator: str) -> str:
    """Without the spaces that align columns, or that would hide a cell's opening quote."""
    if separator == " ":
        return "\n".join(" ".join(line.split()) for line in text.split("\n"))
    if ' "' not in text:
        return text
    mark = re.escape(separator)
    return re.sub(rf'(?<![^{mark}\n]) +(?="[^"]|""[{mark}\n])', "", text)


def _with_quotes_first(rows: str, header: Header) -> str:
    """As `_evened`, but slower, so as to leave alone what is within a text's quotes."""
    if ' "' not in rows or not header.quoted:
        return rows
    mark = re.escape(header.separator)
    return re.sub(rf'(?<![^{mark}\n]) *("[^"]*(?:""[^"]*)*"?)', r"\1", rows)


def _blocks(
    text: IO[str], header: Header, width: int, file: File, reading: Reading
) -> Iterator[Block]:
    if reading.corpus and header.quoted:
        header = replace(header, quoted=_has_quoted_cells(text, header, file, reading))
    _go_to_rows(text, header)
    line, chunk, named = header.above + 1, "", len(header.names)
    while more := _rest_of_cell(text, file) if chunk else text.read(CHUNK) + _line(text, file):
        more = more if more.endswith("\n") else f"{more}\n"
        if not reading.corpus or header.separator == " ":
            chunk += _evened(more, header.separator)
        else:
            chunk = _with_quotes_first(chunk + more, header)
        if (block := _parse(chunk, line, header, width, file)) is None:
            if len(chunk) > LONGEST_ROW:
                break
            continue
        # Prose has commas and line breaks in any number, and so is no sign of stray quotes.
        prose = reading.corpus and header.separator == ","
        if len(block) < (count := chunk.count("\n")) and not prose:
            _note_swallowed_rows(block, header.separator, reading)
        line, chunk = line + count, ""
        for column in block.columns[named:]:
            if (
                row := pc.index(
                    pc.equal(pc.utf8_trim(pc.utf8_trim_whitespace(column), "\x1a"), ""), False
                ).as_py()
            ) >= 0:
                raise _misshapen(file, block.lines[row], width, header)
        if len(block):
            yield Block(block.lines, block.columns[:named])
    if chunk:
        odd = (k for k, one in enumerate(chunk.split("\n")) if one.count('"') % 2)
        raise InputError(
            f"{file}, from line {line + next(odd, 0)} on: a quote is never closed; mend that"
        )


def _go_to_rows(text: IO[str], header: Header) -> None:
    text.seek(0)
    for _ in range(header.above):
        text.readline()


def _has_quoted_cells(text: IO[str], header: Header, file: File, reading: Reading) -> bool:
    """A text may start with a quote of its own, which would vanish or swallow the next rows.

    Files with tabs or one column are often written without any quoting, and are then read so.
    """
    _go_to_rows(text, header)
    separator, done = header.separator, 0
    spaced = re.compile(rf'" +(?={re.escape(separator)}|$)')
    lines = (
        spaced.sub('"', _evened(line.rstrip("\x1a"), separator)) if '"' in line else line
        for line in iter(lambda: _line(text, file), "")
    )
    rows = csv.reader(lines, delimiter=separator, strict=True)
    try:
        for _ in rows:
            done = rows.line_num
    except csv.Error:
        line = header.above + done + 1
        if separator not in ("\t", _NO_SEPARATOR):
            raise InputError(
                f"{file}, line {line}: a cell starts with a quote and does not end with it; put "
                "the whole text in quotes, and double the quotes within it"
            ) from None
        reading.note(f"quotes are part of the texts, since those on line {line} enclose no cell")
        return False
    return True


def _rest_of_cell(text: IO[str], file: File) -> str:
    """From within quotes, to the first end of a line that is outside them."""
    lines, size, inside = [], 0, True
    while inside and size < CHUNK and (line := _line(text, file)):
        lines.append(line)
        size, inside = size + len(line), line.count('"') % 2 == 0
    return "".join(lines)


def _note_swallowed_rows(block: Block, separator: str, reading: Reading) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    for column in block.columns:
        breaks, cells = (pc.count_substring(column, mark).to_numpy() for mark in ("\n", separator))
        if (rows := (breaks > 0) & (cells == breaks * (len(block.columns) - 1))).any():
            reading.note(
                f"a quoted cell from line {block.lines[rows.argmax()]} on holds what look like "
                "rows; if they are, remove the stray quotes"
            )


def _parse(chunk: str, first: int, header: Header, width: int, file: File) -> Block | None:
    """None if the chunk ends within a cell."""
    separator, odd = header.separator, dict[int, str]()

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    content, names = pa.BufferOutputStream(), list(map(str, range(width)))
    content.write(f"{chunk}{separator.join([_END] * width)}\n".encode())
    table = pyarrow.csv.read_csv(
        buffer := content.getvalue(),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=buffer.size, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if header.quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    count = len(table) + len(odd) - 1
    if count in odd or table[-1][-1].as_py() != _END or table[0][-1].as_py() != _END:
        return None
    columns = [column.combine_chunks()[:-1] for column in table.columns]
    regular, heights = np.delete(np.arange(count), list(odd)), np.ones(count, np.int64)
    if count != chunk.count("\n"):
        heights[regular] += sum(pc.count_substring(c, "\n").to_numpy() for c in columns)
        heights[list(odd)] += np.array([row.count("\n") for row in odd.values()], np.int64)
    lines = first + heights.cumsum() - heights
    fitted = {k: c for k, row in odd.items() if (c := _fit(row, header, width, file, lines[k]))}
    if not fitted:
        return Block(lines[regular], columns)
    added = map(pa.array, zip(*fitted.values(), strict=True))
    columns = [pa.concat_arrays(pair) for pair in zip(columns, added, strict=True)]
    lines = lines[np.concatenate([regular, list(fitted)])]
    return Block(lines, columns).take(lines.argsort())


def _fit(row: str, header: Header, width: int, file: File, line: int) -> list[str] | None:
    """A row with too few or too many cells. None if it is blank or a comment."""
    cells, named = _cells(row.strip("\x1a"), header.separator, header.quoted), len(header.names)
    comment = len(cells) < named or not header.written or header.separator == " "
    if not any(map(str.strip, cells)) or (comment and cells[0].strip().startswith("#")):
        return None
    if len(cells) < named or any(map(str.strip, cells[named:])):
        raise _misshapen(file, line, len(cells), header)
    return _padded(cells[:named], width)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _misshapen(file: File, line: int, cells: int, header: Header) -> InputError:
    others = "under a header of" if header.written else "where other lines have"
    return InputError(
        f"{file}, line {line}: has {cells} cells {others} {len(header.names)}; "
        "complete or remove that line, put quotes round cells that hold the separator, or set the "
        "option separator"
    )
