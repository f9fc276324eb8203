"""How rows become the model's input. It is learned from the source's training rows alone, saved
with the run, and applied by column name to all other rows."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from hpcfl.data.columns import Column
from hpcfl.data.dataset import some
from hpcfl.data.text.tokeniser import Tokeniser
from hpcfl.data.words import as_category, key, near_twins, whole_number
from hpcfl.errors import InputError

_FEW_CATEGORIES = 20
_QUANTITY = re.compile(
    r"[$€£¥] ?-?[\d.,]+|-?\d[\d.,]*( ?[%$€£¥°]| [^\W\d_]+|(?!st|nd|rd|th)[a-z]{2,4})"
    r"|\d{1,4}([-/.])\d\d?\2\d{1,4}([ T].*)?"
)
"""Amounts with a unit, and dates."""


class Feature(BaseModel):
    name: str
    fill: float | None = None
    """For numbers: the mean, which stands in for a missing one."""
    categories: list[str] | None = None
    """Each becomes an input of 0 or 1. All are 0 for a missing value or any other category."""
    declared: bool = False

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)

    def place_of(self, words: Iterable[str]) -> list[int]:
        """Among the categories, or -1."""
        places = {word: place for place, word in enumerate(self.categories or ())}
        return [places.get(word, places.get(as_category(word), -1)) for word in words]


class Moments(BaseModel):
    """One value for each input of a row, or for each channel of a series."""

    mean: list[float]
    std: list[float]


class Features(BaseModel):
    columns: list[Feature] | None = None
    """None for arrays, whose values have no names."""
    label: str | None = None
    missing: str = "refuse"
    missing_values: list[str] = []
    scale: Moments | None = None
    channels_last: bool = True
    clients: list[Moments] | None = None
    """Under `input.standardise = "client"`, unless they are too many to keep."""
    tokeniser: Tokeniser | None = None

    @model_serializer(mode="wrap")
    def _as_saved(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A target's store is named for this, so other data than text has no such entry."""
        return {k: v for k, v in dump(self).items() if k != "tokeniser" or v is not None}

    @property
    def numbers_only(self) -> bool:
        return all(column.categories is None for column in self.columns or ())

    @property
    def change_nothing(self) -> bool:
        """Whether a target with the same columns is read as it would be on its own."""
        given = self.scale or self.tokeniser or self.missing != "refuse" or self.missing_values
        return self.numbers_only and not given

    def is_number(self) -> np.ndarray:
        """For each of a table's inputs."""
        columns = self.columns or []
        return np.repeat([c.categories is None for c in columns], [c.width for c in columns])


def _without_zero(word: str) -> str:
    """Beside other words, only `3.0` counts as `3`. `250.00` may be a code of its own."""
    return as_category(word) if word.endswith(".0") else word


def learn_columns(
    columns: list[Column], training: Iterable[np.ndarray], origin: str, place: str
) -> list[Feature]:
    """Columns that have no value in any training row are left out."""
    sums, counts = np.zeros(len(columns)), np.zeros(len(columns), np.int64)
    seen = {k: np.zeros(len(c.words), bool) for k, c in enumerate(columns) if c.categorical}
    for block in training:
        filled = ~np.isnan(block)
        sums, counts = sums + block.sum(0, where=filled), counts + filled.sum(0)
        for k, found in seen.items():
            found[block[filled[:, k], k].astype(np.int64)] = True
    features = []
    for k in np.flatnonzero(counts).tolist():
        column = columns[k]
        if not column.categorical:
            features.append(Feature(name=column.name, fill=np.nan_to_num(sums[k] / counts[k])))
            continue
        words = [word for word, found in zip(column.words, seen[k], strict=True) if found]
        if not column.declared:
            _require_plain_categories(column, words, counts[k], origin, place)
        numbers = {whole_number(word) for word in words}
        whole = sorted(number for number in numbers if number is not None)
        categories = (
            sorted(set(map(_without_zero, words))) if None in numbers else list(map(str, whole))
        )
        features.append(Feature(name=column.name, categories=categories, declared=column.declared))
    if not features:
        raise InputError(f"{origin}: every feature is missing in the training rows; fill some")
    return features


def _require_plain_categories(
    column: Column, words: list[str], rows: int, origin: str, place: str
) -> None:
    """Text is taken for categories without being asked only where nothing speaks against it."""
    about, insist = f"{origin}: the column {column.name}", f"name it in {place}.categorical"
    if len(words) > max(_FEW_CATEGORIES, rows // 2):
        raise InputError(
            f"{about} has {len(words):,} different values in {rows:,} training rows, as names do; "
            f"{column.how_to_drop(place)}, or {insist}"
        )
    if all(map(_QUANTITY.fullmatch, words)):
        raise InputError(
            f"{about} holds dates or amounts with units, such as {words[0]!r}; write them as plain "
            f"numbers, leave it out with {place}.ignore, or {insist}"
        )
    _refuse_twins(column.words, about, insist)


def _refuse_twins(words: Iterable[str], about: str, insist: str) -> None:
    if twins := near_twins(words):
        raise InputError(
            f"{about} has {twins[0]!r} and {twins[1]!r}, which differ only in case or form; "
            f"spell them alike if they are one category, and {insist} if they are two"
        )


def require_columns(
    features: list[Feature], columns: list[Column], origin: str, place: str
) -> None:
    """Refuse a table whose columns hold other kinds of value than the source's."""
    own = {key(column.name): column for column in columns}
    for feature in features:
        column = own[key(feature.name)]
        if feature.categories is None and column.categorical:
            raise InputError(
                f"{origin}: the column {column.name} holds categories, such as "
                f"{some(list(column.words), 3)}, and in the source numbers; mend it, add marks of "
                f"missing values to {place}.missing_values, or name it in source.categorical"
            )
        if feature.categories and not (feature.declared or column.declared):
            about = f"{origin}: together with the source's, the column {column.name}"
            insist = f"name it in {place}.categorical"
            _refuse_twins([*feature.categories, *column.words], about, insist)


def encoder(features: list[Feature], columns: list[Column]) -> Callable[[np.ndarray], np.ndarray]:
    """From a block of a table's rows, as they were read, to [rows, inputs]."""
    slots = {key(column.name): slot for slot, column in enumerate(columns)}
    taken = np.array([slots[key(feature.name)] for feature in features])
    starts = np.cumsum([0, *(feature.width for feature in features)])
    numeric = np.array([feature.categories is None for feature in features])
    fills = np.array([feature.fill for feature in features if feature.categories is None], float)
    places = {
        k: np.array([*features[k].place_of(columns[taken[k]].words), -1])
        for k in np.flatnonzero(~numeric).tolist()
    }

    def encode(block: np.ndarray) -> np.ndarray:
        numbers = block.take(taken[numeric], axis=1)
        np.copyto(numbers, fills, where=np.isnan(numbers))
        if not places:
            return numbers
        inputs = np.zeros((len(block), starts[-1]))
        inputs[:, starts[:-1][numeric]] = numbers
        for k, place_of in places.items():
            found = place_of[np.nan_to_num(block[:, taken[k]], nan=-1).astype(np.int64)]
            inputs[found >= 0, starts[k] + found[found >= 0]] = 1
        return inputs

    return encode
