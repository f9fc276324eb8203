"""Labels, owners and domains, however they were written down, as one sortable value a sample."""

import re
import unicodedata

import numpy as np

from hpcfl.data.dataset import Dataset
from hpcfl.errors import InputError

_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})([.,]0{1,2}|\.0*)?")
_FRACTION = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")
_UNKNOWN = ("NA", "?", "-", "nan", "None")


def tidy(dataset: Dataset, name: str, notes: list[str]) -> dict[str, np.ndarray]:
    """One array of each split that has it, flat, and of one kind in all of them."""
    columns = {
        split: _flatten(arrays[name][:], dataset.where(split, name), one_hot=name == "y")
        for split, arrays in dataset.splits.items()
        if name in arrays
    }
    if any(column.dtype.kind in "US" for column in columns.values()):
        return _from_text(columns, dataset, name, notes)
    for column in columns.values():
        if column.dtype.kind == "f" and ((column % 1).any() or abs(column).max() >= 2.0**63):
            return columns
        if column.dtype.kind == "u" and column.max() >= 2**63:
            return {split: column.astype(str) for split, column in columns.items()}
    return {split: column.astype(np.int64) for split, column in columns.items()}


def _flatten(array: np.ndarray, place: str, one_hot: bool) -> np.ndarray:
    table = array.reshape(len(array), -1)
    if table.shape[1] == 1:
        return table[:, 0]
    if not one_hot or table.dtype.kind in "US":
        raise InputError(f"{place} has shape {array.shape}; it needs one value for each sample")
    valid = ((table == 1).sum(1) == 1) & ((table != 0).sum(1) == 1)
    if not valid.all():
        raise InputError(
            f"{place}, row {valid.argmin()} (from 0), is neither one label nor one-hot; for "
            'values in place of classes, set task.name = "regression" or write a task'
        )
    return table.argmax(1)


def _from_text(
    columns: dict[str, np.ndarray], dataset: Dataset, name: str, notes: list[str]
) -> dict[str, np.ndarray]:
    """Text that only spells numbers becomes those numbers, so that 10 sorts after 9."""
    words, places = {}, {}
    for split, column in columns.items():
        distinct, places[split] = np.unique(column, return_inverse=True)
        words[split] = [_text(value) for value in distinct.tolist()]
        if "" in words[split]:
            row = (places[split] == words[split].index("")).argmax()
            raise InputError(f"{dataset.where(split, name)}, row {row} (from 0), is blank; fill it")
    every = sorted({word for texts in words.values() for word in texts})
    values: list[int] | list[float] | list[str] = every
    if all(map(_WHOLE.fullmatch, every)):
        values = [int(re.split("[.,]", word)[0]) for word in every]
    elif name == "y" and all(map(_FRACTION.fullmatch, every)):
        values = [float(word) for word in every]
        if all(value.is_integer() and abs(value) < 2**53 for value in values):
            values = [int(value) for value in values]
    elif twins := _near_twins(every):
        doubt = f"{twins[0]!r} and {twins[1]!r} differ only in case or form"
        if name == "y":
            raise InputError(
                f"{dataset.origin}: the labels {doubt}; "
                "spell them alike if they are one class, and rename one if they are two"
            )
        notes.append(f"{doubt}, and count as two {name}s")
    elif len(odd := [w for w in every if not _FRACTION.fullmatch(w)]) == 1 and odd[0] in _UNKNOWN:
        raise InputError(
            f"{dataset.origin}: {name} is {odd[0]} for some samples; fill it or drop those"
        )
    table, spelt = np.array(values), np.array(every)
    return {split: table[spelt.searchsorted(words[split])][places[split]] for split in columns}


def _text(value: object) -> str:
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return " ".join(unicodedata.normalize("NFC", text).split())


def _near_twins(words: list[str]) -> tuple[str, str] | None:
    """Single letters are exempt: `a` and `A` are two classes of handwriting."""
    seen: dict[str, str] = {}
    for word in words:
        bare = unicodedata.normalize("NFKC", word).casefold().removesuffix(".")
        if len(word) > 1 and (twin := seen.setdefault(bare, word)) != word:
            return twin, word
    return None
