"""One file with features and labels."""

import copy
from dataclasses import replace

import numpy as np

from hpcfl.data.columns import Column
from hpcfl.data.dataset import UNSPLIT, USABLE, Arrays, Dataset
from hpcfl.data.readers.conventions import SPLITS
from hpcfl.data.readers.pile import Pile
from hpcfl.data.readers.sheets import open_sheet
from hpcfl.data.readers.sheets.sheet import Block, Sheet, as_words
from hpcfl.data.readers.tables.cells import BLANKS, Cells, Gaps, with_decimal_mark
from hpcfl.data.readers.tables.roles import Roles, assign_roles, distinct_names, label_names
from hpcfl.data.readers.tables.sets import read_sets
from hpcfl.data.readers.tables.texts import read_texts
from hpcfl.data.readers.tables.totals import without_totals
from hpcfl.data.readers.tree import File
from hpcfl.data.reading import Reading
from hpcfl.data.words import Words, key
from hpcfl.errors import InputError


def column_names(file: File, reading: Reading, among: set[str] | None = None) -> set[str]:
    """As keys, or none if it is no table with one of these, or with labels. It leaves no note."""
    among = among or label_names(reading)
    try:
        with open_sheet(file, reading.aside(), among) as sheet:
            names = set(map(key, sheet.names)) - {""}
            return names if names & among else set()
    except InputError:
        return set()


def read_table(file: File, reading: Reading) -> Dataset:
    with open_sheet(file, reading, label_names(reading)) as sheet:
        return read_sheet(sheet, reading, reading.labelled)


def read_sheet(sheet: Sheet, reading: Reading, labelled: bool) -> Dataset:
    sheet = replace(sheet, names=distinct_names(sheet.names, reading))
    roles = assign_roles(sheet, reading, labelled)
    if "y" in roles.tags and not reading.categorical:
        slot = roles.tags["y"]
        roles.features[slot] = Column(sheet.names[slot])
    numeric = [slot for slot, column in roles.features.items() if not column.categorical]
    return with_decimal_mark(
        lambda mark: _read(sheet, copy.deepcopy(roles), reading, mark), sheet, numeric, reading
    )


def _read(sheet: Sheet, roles: Roles, reading: Reading, mark: str | None) -> Dataset:
    cells, gaps = Cells(sheet, roles.features, reading, mark), Gaps(reading)
    columns, tags, piles = list(roles.features.values()), dict(roles.tags), dict[str, Pile]()
    outcome = columns.pop() if tags.get("y") in roles.features else None
    for block in without_totals(sheet, tags.get("y", next(iter(roles.sets), None)), reading):
        values = cells.read(block)
        arrays: Arrays = {"x": values[:, : len(columns)]}
        usable = (
            np.ones(len(block), bool) if reading.missing != "drop" else ~np.isnan(values).any(1)
        )
        if roles.text is not None:
            arrays["x"], filled = read_texts(sheet, block, roles.text, reading)
            usable &= filled
        if roles.sets:
            arrays["y"], filled = read_sets(sheet, block, list(roles.sets), reading)
            usable &= filled
        for role, slot in tags.items():
            if role == "y" and outcome:
                require_numbers(outcome)
                arrays[role], filled = np.nan_to_num(values[:, -1]), ~np.isnan(values[:, -1])
            else:
                arrays[role], filled = tag_words(sheet, block, slot, gaps, reading.place)
            usable &= filled
        if not gaps.refused:
            arrays[USABLE] = usable
        for split, rows in _splits(
            arrays.pop("split", None), sheet, block, tags, reading.place
        ).items():
            own = {
                k: Words(a.distinct, a.codes[rows]) if isinstance(a, Words) else a[rows]
                for k, a in arrays.items()
            }
            piles.setdefault(split, Pile()).add(own, str(sheet.file), finite=False)
    if not piles:
        below = " below its header" * sheet.has_header
        raise InputError(f"{sheet.file} has no rows{below}; check that it is the right file")
    splits = {split: pile.arrays() for split, pile in sorted(piles.items())}
    names = [sheet.names[slot] for slot in ([tags["y"]] if "y" in tags else roles.sets)]
    each_a_class = isinstance(reading.options.label, list)
    label = names[0] if names and not each_a_class else None
    return Dataset(
        str(sheet.file),
        splits,
        columns=columns,
        roles=roles.others,
        label=label if label and not label.isdigit() else None,
        decimal=cells.mark,
        form=sheet.form,
        altered=roles.surplus,
        textual=roles.text is not None,
        classes=names if each_a_class else [],
    )


def require_numbers(outcome: Column) -> None:
    if outcome.words:
        raise InputError(f"{outcome.first_word} is not a finite number, which the task needs")


def tag_words(
    sheet: Sheet, block: Block, slot: int, gaps: Gaps, place: str
) -> tuple[Words, np.ndarray]:
    """A column of labels or owners, and which rows have one. `NA` may be North America."""
    words = as_words(block.columns[slot])
    is_gap = gaps.among(words, BLANKS) if gaps.refused else gaps.among(words)
    missing = is_gap[words.codes]
    if gaps.refused and missing.any():
        row = int(missing.argmax())
        raise InputError(
            f"{sheet.where(block.lines[row], slot)}: needs a value, got "
            f'{str(words.distinct[words.codes[row]])!r}; fill it, or set {place}.missing = "drop"'
        )
    return Words(np.where(is_gap, "", words.distinct), words.codes), ~missing


def _splits(
    words: object, sheet: Sheet, block: Block, tags: dict[str, int], place: str
) -> dict[str, slice | np.ndarray]:
    """The rows of each split."""
    if not isinstance(words, Words):
        return {UNSPLIT: slice(None)}
    splits = np.array([SPLITS.get(word.lower(), "") for word in words.distinct])[words.codes]
    if (row := int((splits == "").argmax())) or not splits[0]:
        raise InputError(
            f"{sheet.where(block.lines[row], tags['split'])}: needs train, validation or test, "
            f"got {str(words.distinct[words.codes[row]])!r}; mend it, or leave the "
            f"column out with {place}.ignore"
        )
    return {split: np.flatnonzero(splits == split) for split in np.unique(splits).tolist()}
