"""Features, labels and owners in a file each, with a row for each sample, as in UCI's HAR."""

import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hpcfl.data.columns import Column
from hpcfl.data.dataset import UNSPLIT, USABLE, Dataset
from hpcfl.data.options import listed
from hpcfl.data.readers.conventions import (
    PARQUET,
    ROLES,
    WORKBOOKS,
    suffix_of,
    take_split,
    without_suffix,
)
from hpcfl.data.readers.sheets import open_sheet
from hpcfl.data.readers.sheets.sheet import Block, Sheet, as_words
from hpcfl.data.readers.tables.cells import GAPS, Cells, Gaps, with_decimal_mark
from hpcfl.data.readers.tables.numbers import is_number
from hpcfl.data.readers.tables.sets import read_sets
from hpcfl.data.readers.tables.table import read_sheet, require_numbers, tag_words
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File
from hpcfl.data.reading import Labels, Reading
from hpcfl.data.spool import Rows
from hpcfl.data.words import Words, as_category, key
from hpcfl.errors import InputError

_OPTION = {"y": "label", "client": "client"}
_ONE_NAME = re.compile(r'"[^"]*"|\([^)]*\)|\[[^]]*]|(?<!Unnamed: )\d,\d')
"""Where a header's comma belongs to the name: in quotes, in brackets, or as in `PM2,5`."""


def read_files_apart(files: Mapping[str, File], reading: Reading) -> Dataset:
    """`files` has `x` and `y`, and perhaps `client` and `domain`. Options may name the files."""
    ignored = {key(name): name for name in listed(reading.use("ignore"))}
    roles = [role for role in files if role != "x"]
    for role in roles[1:]:
        if names := ignored.keys() & {role, _stem(files[role])}:
            roles.remove(role)
            ignored = {k: v for k, v in ignored.items() if k not in names}
            reading.met.update(names)
    with ExitStack() as opened:
        features = opened.enter_context(_open_features(files["x"], reading))
        rows, chosen = sum(map(len, features.blocks())), {}
        for role in roles:
            bare = reading.but(header=False, separator=_separator(files[role], features, reading))
            sheet = opened.enter_context(open_sheet(files[role], bare))
            sheet = _below_header(sheet, features, rows, role)
            chosen[role] = sheet, _choose(sheet, features, role, reading)
        ignore = [*ignored.values(), *_copies_of_labels(features, *chosen["y"], reading)]
        owners = None if "client" in roles else reading.options.client
        dataset = read_sheet(features, reading.but(ignore=ignore or None, client=owners), False)
        if len(dataset.splits.get(UNSPLIT, {}).get("x", ())) != rows:
            raise InputError(f"{files['x']} has a split column or a row of totals; remove that")
        arrays = dataset.splits[UNSPLIT]
        for role, (sheet, slots) in chosen.items():
            arrays[role], filled = _read(sheet, slots, role, reading)
            if role == "y" and isinstance(reading.options.label, list):
                dataset.classes = [sheet.names[slot] for slot in slots]
            if USABLE in arrays:
                arrays[USABLE] = arrays[USABLE][:] & filled
    return dataset


def _open_features(file: File, reading: Reading) -> AbstractContextManager[Sheet]:
    """A file of texts is a table without labels, and may have no other column."""
    if not (reading.corpus and reading.text):
        return open_sheet(file, reading)
    return open_sheet(file, replace(reading, labels=Labels("none")), {key(reading.text)})


def _separator(file: File, features: Sheet, reading: Reading) -> str:
    """Of a file of labels or owners. A tab keeps `0,5` and `heart failure` whole."""
    if suffix_of(file.name) in (*PARQUET, *WORKBOOKS):
        return "auto"
    with open_text(file) as text:
        first, second = text.readline().strip(), text.readline().strip()
    with open_sheet(file, reading.aside().but(header=False, separator="auto")) as sheet:
        if len(sheet.names) == 1:
            return {",": "comma", ";": "semicolon"}.get(first[-1:], "tab")
        if sheet.separator == "space" and not _ends_in_numbers(sheet):
            return "tab"
        if reading.labels.kind == "sets" and sheet.separator == "bar" != features.separator:
            return "tab"
        if sheet.separator != "comma" or features.separator == "comma":
            return sheet.separator
    if first.startswith(",") or (reading.labels.kind != "sets" and _names_several(first)):
        return "comma"
    if reading.options.decimal == "," or _has_decimal_commas(features):
        reading.note(f"{file.name} is read as one column, so its commas do not part values")
        return "tab"
    if is_number(first):
        return "tab" if features.separator == "semicolon" else "comma"
    could_be_decimals = features.separator == "semicolon" and re.fullmatch(r"-?\d+,\d+", second)
    if could_be_decimals and "," in first and reading.labels.kind != "sets":
        raise InputError(
            f"{file}: {second} could be one number or two, since the header has a comma; if it is "
            "one, take the comma out of the header, and otherwise part the columns by semicolons"
        )
    return "comma" if "," in first else "tab"


def _names_several(line: str) -> bool:
    """Whether it is a header with a comma between two names."""
    opening, *later = map(key, line.split(","))
    if not later or is_number(line):
        return False
    usual = opening in ("id", "index") or later[-1] in (*ROLES["y"], *ROLES["client"])
    return usual or bool(re.search(r",\w", _ONE_NAME.sub("name", line)))


def _has_decimal_commas(sheet: Sheet) -> bool:
    blocks = itertools.islice(sheet.blocks(), 1) if sheet.separator != "auto" else ()
    cells = (cell for block in blocks for k in range(min(len(block), 100)) for cell in block.row(k))
    return any("," in cell and is_number(cell) for cell in cells)


def _ends_in_numbers(sheet: Sheet) -> bool:
    """Or in an index and a label, as R writes them."""
    try:
        block = next(sheet.blocks())
    except (InputError, StopIteration):
        return False
    return all(map(is_number, block.row(len(block) - 1)[:-1]))


def _stem(file: File) -> str:
    return key(take_split(posixpath.basename(without_suffix(file.name)))[0])


def _below_header(sheet: Sheet, features: Sheet, rows: int, role: str) -> Sheet:
    """A header of one word looks like a label, and a missing label like a blank line."""
    blocks = list((sheet.all_rows if sheet.all_rows and len(sheet.names) == 1 else sheet.blocks)())
    columns = zip(*(block.columns for block in blocks), strict=True)
    lines = np.concatenate([np.zeros(0, np.int64), *(block.lines for block in blocks)])
    whole = Block(lines, list(map(pa.concat_arrays, columns)))
    last = as_words(whole.columns[-1]) if blocks else Words.repeat("", 0)
    filled = np.flatnonzero(last.distinct[last.codes] != "").max(initial=-1) + 1
    if len(sheet.names) > 1:
        filled = len(whole)
    has_header = False
    if filled and not sheet.has_header and len(whole) > rows:
        first, *others = (last.distinct[k] for k in np.unique(last.codes))
        word = (
            not is_number(first)
            and first.lower() not in GAPS
            and (last.codes == last.codes[0]).sum() == 1
        )
        sure = word and (key(first) in ROLES[role] or all(map(is_number, filter(None, others))))
        possible = word or (
            features.has_header and first.isdigit() and int(first) < len(sheet.names)
        )
        has_header = sure or (possible and filled == rows + 1)
        if possible and features.has_header and not has_header:
            raise InputError(
                f"{sheet.file} ends in blank lines, so {first} could be its header or a value; "
                f"remove those lines, or call the column {_OPTION.get(role, role)}"
            )
    if not filled <= rows + has_header <= len(whole):
        raise InputError(
            f"{sheet.file} has {filled - has_header:,} rows, and {features.file} has {rows:,}; "
            "each needs one for each sample"
        )
    names = [name.strip() for name in whole.row(0)] if has_header else sheet.names
    body = whole.take(has_header + np.arange(rows))
    return replace(
        sheet, names=names, blocks=lambda: iter([body]), has_header=has_header or sheet.has_header
    )


def _choose(sheet: Sheet, features: Sheet, role: str, reading: Reading) -> list[int]:
    """The columns to read. Any that the features' file has too must agree with it, row by row."""
    keys, theirs = list(map(key, sheet.names)), list(map(key, features.names))
    option = _OPTION.get(role)
    given = getattr(reading.options, option) if option else None
    if isinstance(given, list):
        if absent := [name for name in given if key(name) not in keys]:
            raise InputError(f"{reading.place}.label: {sheet.file} has no {absent[0]}; check it")
        return [keys.index(key(name)) for name in reading.use("label")]
    if option and given is not None and key(given) in (*keys, _stem(sheet.file)):
        reading.use(option)
    if not sheet.has_header or len(keys) == 1:
        if len(keys) > 1:
            reading.note(f"all {len(keys)} columns of {_stem(sheet.file)} are read as its values")
        return list(range(len(keys)))
    shared = [k for k, name in enumerate(keys) if name in theirs and not name.isdigit()]
    for slot in shared:
        if not _agree(sheet, slot, features, theirs.index(keys[slot])):
            raise InputError(
                f"{sheet.file} and {features.file} differ in the column "
                f"{sheet.names[slot] or slot + 1}; put their rows in the same order"
            )
    usual = ROLES[role] if given is None else [key(given)]
    found = [keys.index(name) for name in usual if name in keys][:1]
    rest = [k for k, name in enumerate(keys) if name and k not in shared]
    numbered = all(keys[k].isdigit() for k in rest)
    if not found and (given is not None or not rest or (len(rest) > 1 and not numbered)):
        raise InputError(
            f"{sheet.file} has the columns {', '.join(sheet.names)}; "
            f"name one as {reading.place}.{option or 'label'}"
        )
    for slot in (slot for slot in rest if found and slot not in found):
        _require_same_order(sheet, slot, features)
    return found or rest


def _require_same_order(sheet: Sheet, slot: int, features: Sheet) -> None:
    """A column of names may be called otherwise in the features' file."""
    own = _words(sheet, slot)
    if len(ordered := np.unique(own)) < len(own):
        return
    for other, name in enumerate(features.names):
        if not other or "id" in name.lower():
            theirs = _words(features, other)
            if np.array_equal(np.sort(theirs), ordered) and not np.array_equal(theirs, own):
                raise InputError(
                    f"{sheet.file} has the column {sheet.names[slot]} in another order than "
                    f"{features.file} has {name}; put their rows in the same order"
                )


def _words(sheet: Sheet, slot: int) -> np.ndarray:
    column = Words.join([as_words(block.columns[slot]) for block in sheet.blocks()])
    return np.array(list(map(as_category, column.distinct.tolist())))[column.codes]


def _agree(first: Sheet, one: int, second: Sheet, other: int) -> bool:
    return np.array_equal(_words(first, one), _words(second, other))


def _copies_of_labels(
    features: Sheet, labels: Sheet, slots: list[int], reading: Reading
) -> Iterator[str]:
    suspects = {*ROLES["y"], key(labels.names[slots[0]])}
    for slot, name in enumerate(features.names if features.has_header else ()):
        if key(name) in suspects and _agree(features, slot, labels, slots[0]):
            reading.note(f"the column {name} repeats the labels, and is left out of the features")
            yield name


def _read(sheet: Sheet, slots: list[int], role: str, reading: Reading) -> tuple[Rows, np.ndarray]:
    """The array, and which rows have a value. Several columns are one-hot, or several outcomes."""
    (block,) = sheet.blocks()
    if role == "y" and reading.labels.kind == "sets":
        return read_sets(sheet, block, slots, reading)
    if len(slots) == 1 and (role != "y" or not reading.needs_numbers):
        words, filled = tag_words(sheet, block, slots[0], Gaps(reading), reading.place)
        return _numbers_of_savetxt(words), filled

    def read(mark: str | None) -> np.ndarray:
        columns = {slot: Column(sheet.names[slot]) for slot in slots}
        values = Cells(sheet, columns, reading, mark).read(block)
        for column in columns.values():
            require_numbers(column)
        return values

    values = with_decimal_mark(read, sheet, slots, reading)
    return np.nan_to_num(values[:, 0] if len(slots) == 1 else values), ~np.isnan(values).any(1)


def _numbers_of_savetxt(words: Words) -> Words:
    """numpy writes the owner 3 as 3.000000000000000000e+00."""
    short = [
        f"{float(w):.17g}" if "e+" in w and is_number(w) else w for w in words.distinct.tolist()
    ]
    return Words(np.array(short), words.codes)
