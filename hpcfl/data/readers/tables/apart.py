"""Features, labels and owners in a file each, with a row for each sample, as in UCI's HAR."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from hpcfl.data.columns import Column
from hpcfl.data.dataset import UNSPLIT, USABLE, Dataset
from hpcfl.data.readers.conventions import ROLES
from hpcfl.data.readers.sheets import open_sheet
from hpcfl.data.readers.sheets.sheet import Block, Sheet, as_words
from hpcfl.data.readers.tables.cells import Cells, Gaps, with_decimal_mark
from hpcfl.data.readers.tables.numbers import is_number
from hpcfl.data.readers.tables.table import read_sheet, require_numbers, tag_words
from hpcfl.data.readers.tree import File
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Rows
from hpcfl.data.words import Words, key
from hpcfl.errors import InputError


def read_files_apart(files: Mapping[str, File], reading: Reading) -> Dataset:
    """`files` has `x` and `y`, and perhaps `client` and `domain`."""
    bare = replace(reading, options=reading.options.model_copy(update={"client": None}))
    headless = replace(bare, options=bare.options.model_copy(update={"header": False}))
    with open_sheet(files["x"], reading) as features:
        dataset = read_sheet(features, bare if "client" in files else reading, labelled=False)
        if UNSPLIT not in dataset.splits:
            raise InputError(f"{files['x']} has a split column; put the labels in that file too")
        arrays = dataset.splits[UNSPLIT]
        for role in sorted(files.keys() - {"x"}):
            with open_sheet(files[role], headless) as sheet:
                sheet = _below_header(sheet, features, len(arrays["x"]))
                slots = _choose(sheet, features, role, reading)
                arrays[role], filled = _read(sheet, slots, role, reading)
            if USABLE in arrays:
                arrays[USABLE] = arrays[USABLE][:] & filled
    return dataset


def _below_header(sheet: Sheet, features: Sheet, rows: int) -> Sheet:
    """A header of one word looks like a label, so the number of rows tells whether there is one."""
    count, first = sum(map(len, sheet.blocks())), next(sheet.blocks(), None)
    if count == rows:
        return sheet
    names = [name.strip() for name in first.row(0)] if first else []
    if (
        sheet.has_header
        or count != rows + 1
        or not (features.has_header or not is_number(names[-1]))
    ):
        raise InputError(
            f"{sheet.file} has {count:,} rows, and {features.file} has {rows:,}; "
            "each needs one for each sample"
        )

    def blocks() -> Iterator[Block]:
        every = sheet.blocks()
        top = next(every)
        return filter(len, itertools.chain([top.take(np.arange(1, len(top)))], every))

    return replace(sheet, names=names, blocks=blocks, has_header=True)


def _choose(sheet: Sheet, features: Sheet, role: str, reading: Reading) -> list[int]:
    """The columns to read. Any that the features' file has too must agree with it, row by row."""
    keys, theirs = list(map(key, sheet.names)), list(map(key, features.names))
    if not sheet.has_header or len(keys) == 1:
        return list(range(len(keys)))
    shared = [k for k, name in enumerate(keys) if name in theirs and not name.isdigit()]
    for slot in shared:
        own, other = _words(sheet, slot)[:], _words(features, theirs.index(keys[slot]))[:]
        if len(own) != len(other) or (own != other).any():
            raise InputError(
                f"{sheet.file} and {features.file} differ in the column "
                f"{sheet.names[slot] or slot + 1}; put their rows in the same order"
            )
    option = "label" if role == "y" else role
    given = reading.use(option) if role != "domain" else None
    usual = ROLES[role] if given is None else [key(given)]
    found = [keys.index(name) for name in usual if name in keys][:1]
    rest = [k for k, name in enumerate(keys) if name and k not in shared]
    numbered = all(keys[k].isdigit() for k in rest)
    if not found and (given is not None or not rest or (len(rest) > 1 and not numbered)):
        raise InputError(
            f"{sheet.file} has the columns {', '.join(sheet.names)}; "
            f"name one as {reading.place}.{option}"
        )
    return found or rest


def _words(sheet: Sheet, slot: int) -> Words:
    return Words.join([as_words(block.columns[slot]) for block in sheet.blocks()])


def _read(sheet: Sheet, slots: list[int], role: str, reading: Reading) -> tuple[Rows, np.ndarray]:
    """The array, and which rows have a value. Several columns are one-hot, or several outcomes."""
    if len(slots) == 1 and (role != "y" or reading.categorical):
        gaps = Gaps(reading)
        pieces = [
            tag_words(sheet, block, slots[0], gaps, reading.place) for block in sheet.blocks()
        ]
        words = Words.join([words for words, _ in pieces])
        return _numbers_of_savetxt(words), np.concatenate([filled for _, filled in pieces])

    def read(mark: str | None) -> np.ndarray:
        columns = {slot: Column(sheet.names[slot]) for slot in slots}
        values = np.concatenate(
            list(map(Cells(sheet, columns, reading, mark).read, sheet.blocks()))
        )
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
