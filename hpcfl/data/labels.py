"""Labels, owners and domains, however they were written down, as one sortable value a sample."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcfl.data.dataset import SITE, UNSPLIT, Dataset, some
from hpcfl.data.options import Value, listed
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Rows
from hpcfl.data.words import Words, key, naturally, near_twins, plain, whole_number
from hpcfl.errors import InputError

_FRACTION = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")
_UNKNOWN = ("NA", "?", "-", "nan", "None")


@dataclass(frozen=True)
class Tag:
    values: np.ndarray
    """Those that occur in any split, in order."""
    codes: dict[str, np.ndarray]
    """For each split that has the array, each sample's place among the values."""

    @property
    def names(self) -> list[str]:
        return list(map(str, self.values.tolist()))


def tidy(dataset: Dataset, name: str, reading: Reading) -> Tag | None:
    """One of the data set's arrays, flat, and of one kind in all splits."""
    columns = {
        split: Words.of(_flatten(arrays[name], dataset.where(split, name), one_hot=name == "y"))
        for split, arrays in dataset.splits.items()
        if name in arrays
    }
    if not columns:
        return None
    distinct = {split: column.distinct for split, column in columns.items()}
    if any(values.dtype.kind in "US" for values in distinct.values()):
        distinct = _from_text(columns, dataset, name, reading)
    elif any(values.dtype.kind == "u" and values.max() >= 2**63 for values in distinct.values()):
        distinct = {split: values.astype(str) for split, values in distinct.items()}
    elif all(map(_are_whole, distinct.values())):
        distinct = {split: values.astype(np.int64) for split, values in distinct.items()}
    every = np.unique(np.concatenate(list(distinct.values())))
    return Tag(every, {k: every.searchsorted(v)[columns[k].codes] for k, v in distinct.items()})


def sites(dataset: Dataset, reading: Reading) -> Tag | None:
    """The clients that files are named for. A sample has -1 if its site trains on nothing."""
    columns = {
        split: Words.of(_flatten(arrays[SITE], dataset.origin, one_hot=False))
        for split, arrays in dataset.splits.items()
        if SITE in arrays
    }
    training = columns.get("train", columns.get(UNSPLIT))
    names = sorted({*training.distinct.tolist()} - {""}, key=naturally) if training else []
    if len(names) < 2:
        return None
    # A client's test file may be spelt otherwise than its training file.
    places = {key(name): k for k, name in enumerate(names)} | {
        name: k for k, name in enumerate(names)
    }
    if twins := near_twins(names):
        reading.note(f"{twins[0]!r} and {twins[1]!r} differ only in case or form, and count as two")
    codes = {
        split: np.array(
            [places.get(name, places.get(key(name), -1)) for name in column.distinct.tolist()]
        )[column.codes]
        for split, column in columns.items()
    }
    return Tag(np.array(names), codes)


def as_yes_or_no(labels: Tag, reading: Reading, origin: str) -> Tag:
    """`positive` makes the classes 0 and 1."""
    option, positive = f"{reading.place}.positive", np.zeros(len(labels.values), bool)
    absent = []
    for value in listed(reading.use("positive")):
        positive |= (found := _equal(labels.values, value))
        absent += [] if found.any() else [value]
    # A target may lack some of the labels that the source has.
    if not positive.any() or (absent and reading.place == "source"):
        raise InputError(
            f"{option}: no sample of {origin} has the label {some(absent) or 'that it lists'}; "
            f"choose from {some(labels.names, 20)}"
        )
    if absent:
        reading.note(f"no sample has the label {some(absent)}, which {option} lists")
    ones, zeros = (some(labels.values[mask].tolist()) for mask in (positive, ~positive))
    reading.note(f"class 1 is {ones}, and class 0 is {zeros or 'nothing'}")
    return Tag(np.arange(2), {k: positive.astype(np.int64)[v] for k, v in labels.codes.items()})


def _equal(values: np.ndarray, value: Value) -> np.ndarray:
    if values.dtype.kind == "U":
        same = values == plain(value)
        return same if same.any() else np.char.lower(values) == plain(value).lower()
    if isinstance(value, str) and not _FRACTION.fullmatch(value):
        return np.zeros(len(values), bool)
    return values == (float(value) if isinstance(value, str) else value)


def require_classes(labels: Tag, distinct: int, samples: int, origin: str) -> None:
    if labels.values.dtype.kind == "f" and distinct > max(10, samples // 2):
        raise InputError(
            f"{origin}: {distinct} different labels for {samples} samples look "
            'like values, not classes; set task.name = "regression"'
        )


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or not ((values % 1).any() or abs(values).max() >= 2.0**63)


def _flatten(array: Rows, place: str, one_hot: bool) -> np.ndarray | Words:
    if isinstance(array, Words):
        return array
    table = array[:].reshape(len(array), -1)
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
    columns: dict[str, Words], dataset: Dataset, name: str, reading: Reading
) -> dict[str, np.ndarray]:
    """Text that only spells numbers becomes those numbers, so that 10 sorts after 9."""
    words = {split: list(map(plain, own.distinct.tolist())) for split, own in columns.items()}
    for split, own in words.items():
        if "" in own:
            row = (columns[split].codes == own.index("")).argmax()
            raise InputError(f"{dataset.where(split, name)}, row {row} (from 0), is blank; fill it")
    every = sorted({word for own in words.values() for word in own})
    values: list[Any] = [whole_number(word) for word in every]
    if None in values and name == "y" and all(map(_FRACTION.fullmatch, every)):
        values = [float(word) for word in every]
        if all(value.is_integer() and abs(value) < 2**53 for value in values):
            values = [int(value) for value in values]
        elif len(set(values)) < len(every) and _are_codes(columns, words, dataset, reading):
            values = every
    elif None in values:
        values = _without_final_periods(every, words, reading) if name == "y" else every
        _check_spelling(sorted(set(values)), dataset.origin, name, reading)
    table, spelt = np.array(values), np.array(every)
    return {split: table[spelt.searchsorted(own)] for split, own in words.items()}


def _are_codes(
    columns: dict[str, Words], words: dict[str, list[str]], dataset: Dataset, reading: Reading
) -> bool:
    """Whether 250.1 and 250.10 are two labels. One program writes a number in one way, so they
    are if one file has both."""
    for split, column in columns.items():
        named = dataset.splits[split].get(SITE, Words.repeat("", len(column)))
        files = Words.of(_flatten(named, dataset.origin, one_hot=False))
        seen: dict[tuple[int, float], str] = {}
        for file, code in np.unique(np.c_[files.codes, column.codes], axis=0).tolist():
            word = words[split][code]
            if "." in word and (twin := seen.setdefault((file, float(word)), word)) != word:
                reading.note(
                    f"the labels {twin} and {word} are read as codes, and so as two classes; "
                    "write them alike if they are one"
                )
                reading.corrections.append(f"the labels {twin} and {word} were one class")
                return True
    reading.note("labels that are written differently but are one number count as one class")
    return False


def _without_final_periods(
    every: list[str], words: dict[str, list[str]], reading: Reading
) -> list[str]:
    """The test file of UCI's Adult ends every line with a period, and the other file none."""
    test, rest = set(words.get("test", ())), set(words.get("train", ()))
    if not test or not all(w.endswith(".") and w[:-1] in rest and w not in rest for w in test):
        return every
    reading.note("the period that ends every test label is dropped")
    return [word[:-1] if word in test else word for word in every]


def _check_spelling(every: list[str], origin: str, name: str, reading: Reading) -> None:
    if twins := near_twins(every):
        doubt = f"{twins[0]!r} and {twins[1]!r} differ only in case or form"
        if name == "y":
            raise InputError(
                f"{origin}: the labels {doubt}; "
                "spell them alike if they are one class, and rename one if they are two"
            )
        reading.note(f"{doubt}, and count as two {name}s")
    elif len(odd := [w for w in every if not _FRACTION.fullmatch(w)]) == 1 and odd[0] in _UNKNOWN:
        raise InputError(
            f"{origin}: {name} is {odd[0]} for some samples; fill it, or drop those, as "
            f"{reading.place}.missing and {reading.place}.missing_values do in a table"
        )
    elif marks := [word for word in every if word in ("?", "NA")]:
        reading.note(f"{marks[0]} counts as a {'class' if name == 'y' else name}, not as missing")
