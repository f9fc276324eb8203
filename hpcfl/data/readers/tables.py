"""CSV and TSV: a label column, perhaps client, domain and split columns, and numeric features."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from hpcfl.data.dataset import UNSPLIT, Arrays, Dataset, some
from hpcfl.data.options import listed
from hpcfl.data.readers.conventions import ROLES, SPLITS
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, guard
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Spool
from hpcfl.data.words import key
from hpcfl.errors import InputError
from hpcfl.options import suggest

_HEADER_WITHIN = 100
_BLOCK_CELLS = 1 << 18
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_TYPESET = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def read_table(file: File, reading: Reading) -> Dataset:
    with guard(file, csv.Error), open_text(file) as text:
        header = _find_header(text, file, reading)
        roles, features = _sort_columns(header, file, reading)
        numeric = features if reading.categorical else [*features, roles.pop("y")]
        mark = _decimal_mark(_rows(text, header, file), numeric, file, reading)
        x, values = Spool((len(features),), np.float64), []
        tags: dict[str, list[str]] = {role: [] for role in roles}
        rows = _rows(text, header, file)
        while block := list(itertools.islice(rows, 1 + _BLOCK_CELLS // len(header.names))):
            numbers = _numbers(block, numeric, mark, header, file, reading)
            x.append(numbers[:, : len(features)])
            values.append(numbers[:, -1].copy())
            for role, column in roles.items():
                tags[role] += _words(block, role, column, header, file)
    if not len(x):
        raise InputError(f"{file} has no rows below its header; check that it is the right file")
    arrays: Arrays = {"x": x, "y": np.concatenate(values)}
    arrays |= {role: np.array(words) for role, words in tags.items()}
    names = [header.names[column] for column in features]
    dataset = Dataset(str(file), {UNSPLIT: arrays}, columns=names)
    if "split" in arrays:
        splits, dataset.splits = arrays.pop("split")[:], {}
        for split in np.unique(splits).tolist():
            chosen = np.flatnonzero(splits == split)
            dataset.splits[split] = {name: array[chosen] for name, array in arrays.items()}
    return dataset


def _find_header(text: IO[str], file: File, reading: Reading) -> _Header:
    """The widest of the first lines that name a label column, since a title may name one too."""
    label = reading.options.label
    wanted, widest = {key(label)} if label else set(ROLES["y"]), list[str]()
    found = []
    for number, line in enumerate(itertools.islice(text, _HEADER_WITHIN), start=1):
        options = [
            (next(csv.reader([line], delimiter=d, skipinitialspace=True), []), d) for d in ",;\t|"
        ]
        for cells, delimiter in sorted(options, key=lambda option: -len(option[0])):
            names = [cell.strip().lstrip("#\ufeff").strip() for cell in cells]
            filled = [name for name in names if name]
            if len(filled) > 1 and wanted & set(map(key, names)):
                found.append((-len(filled), number, delimiter, names))
            widest = max(widest, filled, key=len)
    if found:
        return _Header(*min(found)[1:])
    raise InputError(
        f"{file} has no header with a column called {label or 'label'}; its columns seem to be "
        f"{some(widest, 20) or 'none'}. Add a header, or name the column as {reading.place}.label"
    )


def _sort_columns(
    header: _Header, file: File, reading: Reading
) -> tuple[dict[str, int], list[int]]:
    """The column of each role, and those of the features. Nameless ones are row numbers."""
    options, place, columns = reading.options, reading.place, dict[str, int]()
    for column, name in enumerate(header.names):
        if (
            name
            and not name.startswith("Unnamed: ")
            and columns.setdefault(key(name), column) != column
        ):
            raise InputError(
                f"{file}, line {header.line}: two columns are called {name}; rename one"
            )
    ignored = [("ignore", name) for name in listed(options.ignore)]
    for option, name in [*ignored, *(("client", name) for name in listed(options.client))]:
        if key(name) not in columns:
            raise InputError(
                f"{place}.{option}: {file} has no column {name}; {suggest(name, columns)}"
            )
    for _, name in ignored:
        columns.pop(key(name), None)
    roles = {}
    for role, given, usual in (
        ("y", options.label, ROLES["y"]),
        ("client", options.client, ROLES["client"]),
        ("domain", None, ROLES["domain"]),
        ("split", None, ("split",)),
    ):
        found = [name for name in ([key(given)] if given else usual) if name in columns]
        option = f"{place}.{'label' if role == 'y' else role}"
        if (len(found) > 1 and found[0] != usual[0]) or (role == "y" and not found):
            raise InputError(
                f"{file}: the column could be {' or '.join(found) or 'any'}; set {option}"
            )
        if found:
            roles[role] = columns.pop(found[0])
    if not columns:
        raise InputError(f"{file} has no column of features; add some")
    for column in range(1, max(*columns.values(), *roles.values())):
        if not header.names[column] or header.names[column].startswith("Unnamed: "):
            reading.notes.append(f"column {column + 1} has no name, and is left out")
    for name in sorted(columns.keys() & {"id", "index", "row"}):
        reading.notes.append(f"the column {name} counts as a feature; {place}.ignore leaves it out")
    return roles, list(columns.values())


def _rows(text: IO[str], header: _Header, file: File) -> Iterator[Row]:
    """(line, cells), without blank rows, comments and repeats of the header."""
    text.seek(0)
    lines = (line.rstrip("\x1a") for line in itertools.islice(text, header.line, None))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    width = max(column for column, name in enumerate(header.names) if name) + 1
    for cells in reader:
        if not any(map(str.strip, cells)):
            continue
        first, line = cells[0].strip().lstrip("\ufeff"), header.line + reader.line_num
        if (
            first == header.names[0]
            and [c.strip() for c in cells[1:width]] == header.names[1:width]
        ):
            continue
        if first.startswith("#") and len(cells) < width:
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise InputError(
                f"{file}, line {line}: has {len(cells)} cells under a header of {width}; "
                "complete or remove that line, and put quotes round cells that hold the separator"
            )
        yield line, cells


def _decimal_mark(rows: Iterator[Row], columns: list[int], file: File, reading: Reading) -> str:
    """From the first number that reads only one way: 0,5 and 1.234,5 do; 1,234 does not."""
    if reading.options.decimal != "auto":
        return reading.options.decimal
    doubt = None
    for line, cells in rows:
        joined = "".join(cells)
        for column in columns if "," in joined or "." in joined else ():
            cell = cells[column].translate(_TYPESET).strip()
            if _EITHER_MARK.fullmatch(cell):
                doubt = doubt or ((line, cell) if "," in cell else None)
            elif len(marks := [m for m, form in _NUMBER.items() if form.fullmatch(cell)]) == 1:
                return marks[0]
    if doubt:
        raise InputError(
            f"{file}, line {doubt[0]}: the comma in {doubt[1]} could mark decimals or thousands; "
            f'set {reading.place}.decimal to "," or "."'
        )
    return "."


def _numbers(
    block: list[Row], columns: list[int], mark: str, header: _Header, file: File, reading: Reading
) -> np.ndarray:
    if mark == ".":
        try:
            plain = np.array([[cells[c] for c in columns] for _, cells in block], np.float64)
            if np.isfinite(plain).all():
                return plain
        except ValueError:
            pass
    numbers = np.empty((len(block), len(columns)))
    for row, (line, cells) in enumerate(block):
        for slot, column in enumerate(columns):
            numbers[row, slot] = value = _number(cells[column], mark)
            if not math.isfinite(value):
                cell, other = cells[column].strip(), "," if mark == "." else "."
                remedy = f"mend it, or drop the column with {reading.place}.ignore"
                fault = f"{cell!r} is not a finite number; {remedy}"
                if cell.lower() in _MISSING:
                    fault = "the value is missing or NaN; fill it or drop the row"
                elif math.isfinite(_number(cell, other)):
                    fault = (
                        f"{cell} does not have the table's decimal mark, {mark!r}; write all alike"
                    )
                raise InputError(f"{file}, line {line}, column {header.names[column]}: {fault}")
    return numbers


def _number(cell: str, mark: str) -> float:
    cell = cell.translate(_TYPESET).strip()
    if cell.lower() in ("true", "false"):
        return float(cell.lower() == "true")
    try:
        if _NUMBER[mark].fullmatch(cell):
            return float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
    except ValueError:
        pass
    return math.nan


def _words(block: list[Row], role: str, column: int, header: _Header, file: File) -> list[str]:
    words = [cells[column].strip() for _, cells in block]
    for word in dict.fromkeys(words):
        if word.lower() in ("", "nan", "#n/a", "n/a", "null") or (
            role == "split" and word.lower() not in SPLITS
        ):
            need = "train, validation or test" if role == "split" else "a value"
            raise InputError(
                f"{file}, line {block[words.index(word)][0]}, column {header.names[column]}: "
                f"needs {need}, got {word!r}; fill it or drop the row"
            )
    return [SPLITS[word.lower()] for word in words] if role == "split" else words
