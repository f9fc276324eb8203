"""Make one data set of several files."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hpcfl.data.columns import Column
from hpcfl.data.dataset import SITE, UNSPLIT, Dataset, some
from hpcfl.data.options import listed
from hpcfl.data.readers.copies import Copies
from hpcfl.data.readers.pile import Pile
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Rows, Spool, blocks
from hpcfl.data.words import Words, key
from hpcfl.errors import InputError
from hpcfl.options import suggest


@dataclass(frozen=True)
class Piece:
    dataset: Dataset
    split: str
    """The one that its file is named for. It counts unless the file has its own splits."""
    site: str = ""
    domain: str = ""


def join(origin: str, pieces: Iterable[Piece], reading: Reading) -> Dataset:
    """Takes one piece at a time, as each holds files open."""
    piles: dict[str, Pile] = {}
    files: dict[str, list[str]] = {}
    joined, first, place, marks = None, "", reading.place, dict[str, str]()
    copies = Copies()
    for piece in pieces:
        dataset = piece.dataset
        dataset.check(reading.labelled)
        if joined is None:
            blank = [Column(c.name, c.declared, c.inherited) for c in dataset.columns]
            joined = replace(dataset, origin=origin, columns=blank, empty_clients=[])
            first = dataset.origin
        _require_same_columns(dataset, joined.columns, first, place)
        if dataset.textual != joined.textual:
            raise InputError(f"only one of {first} and {dataset.origin} has text; save them alike")
        for own, arrays in dataset.splits.items():
            split, count = piece.split if own == UNSPLIT else own, len(arrays["x"])
            arrays = {**arrays, SITE: Words.repeat(piece.site, count)}
            if piece.domain:
                arrays.setdefault("domain", Words.repeat(piece.domain, count))
            if dataset.columns:
                arrays["x"] = _recoded(arrays["x"], dataset, joined.columns, place)
            texts = reading.corpus if dataset.textual else None
            copies.add(dataset.origin, split, arrays, texts)
            piles.setdefault(split, Pile()).add(arrays, dataset.origin, finite=False)
            files.setdefault(split, []).append(dataset.origin)
        _merge(dataset, joined, place)
        marks.setdefault(dataset.decimal, dataset.origin)
        if piece.split in (UNSPLIT, "train"):
            joined.empty_clients += dataset.empty_clients
    assert joined
    copies.check(reading)
    if "," in marks and "?" in marks:
        raise InputError(
            f"{marks[',']} has decimal commas, so the points in {marks['?']} could mark decimals "
            f'or thousands; set {place}.decimal = "," for thousands, or write all files alike'
        )
    for name in listed(reading.options.ignore) if joined.columns or joined.form else ():
        if key(name) not in reading.met:
            hint = suggest(str(name), [column.name for column in joined.columns[:100]])
            raise InputError(f"{place}.ignore: no file of {origin} has a column {name}; {hint}")
    if UNSPLIT in piles and len(piles) > 1:
        raise InputError(f"{files[UNSPLIT][0]} has no splits, and other files do; save them alike")
    joined.splits = {split: pile.arrays() for split, pile in piles.items()}
    joined.files = {split: names[0] for split, names in files.items() if len(names) == 1}
    return joined


def _require_same_columns(table: Dataset, columns: list[Column], first: str, place: str) -> None:
    if odd := sorted({key(c.name) for c in table.columns} ^ {key(c.name) for c in columns}):
        raise InputError(
            f"{table.origin} and {first} differ in the columns {some(odd)}; make them alike, "
            f"or leave those out with {place}.ignore"
        )


def _recoded(x: Rows, table: Dataset, columns: list[Column], place: str) -> Rows:
    """In the order of `columns`, and with their numbers for the words."""
    slots = {key(column.name): slot for slot, column in enumerate(table.columns)}
    order, codes = [slots[key(column.name)] for column in columns], {}
    for k, slot in enumerate(order):
        if words := list(table.columns[slot].words):
            codes[k] = np.array([*columns[k].number_words(words, table.origin, place), np.nan])
    if order == sorted(order) and not codes:
        return x
    recoded = Spool((len(order),), np.float64)
    for _, block in blocks(x):
        block = block[:, order]
        for k, new in codes.items():
            block[:, k] = new[np.nan_to_num(block[:, k], nan=-1).astype(np.int64)]
        recoded.append(block)
    return recoded


def _merge(table: Dataset, joined: Dataset, place: str) -> None:
    own = {key(column.name): column for column in table.columns}
    for column in joined.columns:
        other = own[key(column.name)]
        column.first_number = column.first_number or other.first_number
        column.first_word = column.first_word or other.first_word
        column.gaps += other.gaps
        column.require_one_kind(place)
    joined.altered |= table.altered
