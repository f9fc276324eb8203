"""From a table's cells to values: numbers, places among a column's words, and NaN for gaps."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpcfl.data.columns import Column
from hpcfl.data.readers.sheets.sheet import Block, Sheet, as_text, as_words
from hpcfl.data.readers.tables.numbers import (
    Comma,
    decimal_mark,
    is_number,
    needs_mark,
    number,
    plain_numbers,
)
from hpcfl.data.reading import Reading
from hpcfl.data.words import Words, plain
from hpcfl.errors import InputError

BLANKS = ("", "nan", "#n/a", "n/a", "null")
"""No label or owner is called so."""
GAPS = (*BLANKS, "na", "?", "<na>", "\\n", "#div/0!", "#value!", "#ref!", "#num!", "#null!")
_INFINITE = re.compile(r"[+\-\u2212]?(inf|infinity|\u221e)", re.IGNORECASE)
_DECIMAL_POINT = r"^[ +-]*(0?\.[0-9]|[0-9]{4,}\.|[0-9]+\.([0-9]{0,2}|[0-9]{4,}) *$|[0-9.]+[eE])"
Result = TypeVar("Result")


class Gaps:
    """The cells that count as missing."""

    def __init__(self, reading: Reading, mark: str = ".") -> None:
        self.refused, self._met = reading.missing == "refuse", reading.met
        self._given = reading.missing_values
        # Each is a number as a config writes it, or else as the table does.
        numbers = {w: number(w, mark if "," in w else ".") for w in self._given}
        self._numbers = {value: w for w, value in numbers.items() if not math.isnan(value)}

    def among(self, words: Words, usual: tuple[str, ...] = GAPS) -> np.ndarray:
        """For each distinct word."""

        def is_gap(word: str) -> bool:
            if self._numbers and word not in self._given:
                word = self._numbers.get(number(word, "."), word)
            if given := word in self._given:
                self._met.add(word)
            return given or word in usual

        return np.array([is_gap(word.lower()) for word in words.distinct.tolist()], bool)

    def blank_out(self, values: np.ndarray) -> np.ndarray:
        """As float64, with NaN for them. They are compared in the values' own precision."""
        gaps = ~np.isfinite(values)
        for value, word in self._numbers.items():
            if (equal := values == value).any():
                gaps |= equal
                self._met.add(word)
        return np.where(gaps, np.nan, values.astype(np.float64, copy=False))


def with_decimal_mark(
    read: Callable[[str | None], Result], sheet: Sheet, slots: list[int], reading: Reading
) -> Result:
    """Most tables have no comma in any number, so the mark is looked for only when one turns up."""
    if reading.options.decimal != "auto":
        return read(reading.options.decimal)
    try:
        return read(None)
    except Comma:
        mark = decimal_mark(sheet, slots, reading.place)
    meaning = "commas mark decimals, and points" if mark == "," else "commas mark"
    reading.note(f"in numbers, {meaning} thousands, it seems; {reading.place}.decimal says so")
    return read(mark)


class Cells:
    """Reads some columns of a sheet, a block at a time, and finds out what each holds."""

    def __init__(
        self, sheet: Sheet, columns: dict[int, Column], reading: Reading, mark: str | None
    ) -> None:
        """Without a decimal mark it is a point, and a number with a comma raises `Comma`."""
        self._sheet, self._columns, self._reading = sheet, columns, reading
        self._gaps, self._slots = Gaps(reading, mark or "."), list(columns)
        self._mark, self.mark = mark, mark or ""
        """As `Dataset.decimal`."""
        self._plain = True
        """Whether every cell so far was a plain number."""

    def read(self, block: Block) -> np.ndarray:
        """[rows, columns]"""
        values = np.full((len(self._slots), len(block)), np.nan)
        columns, written, worded = list(self._columns.values()), [], []
        for k, (slot, column) in enumerate(self._columns.items()):
            kind = block.columns[slot].type
            if pa.types.is_nested(kind) or "binary" in str(kind):
                raise InputError(
                    f"{self._sheet.file}: the column {column.name} holds {kind}; give each value "
                    f"a column of its own, or leave it out with {self._reading.place}.ignore"
                )
            if column.categorical:
                worded.append(k)
            elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
                values[k] = self._gaps.blank_out(block.columns[slot].to_numpy(zero_copy_only=False))
            else:
                written.append(k)
        if written:
            values[written], have_words = self._numbers(block, [self._slots[k] for k in written])
            worded += [written[k] for k in have_words]
        gaps = np.isnan(values)
        for k in np.flatnonzero(~gaps.all(1)).tolist():
            if not (columns[k].first_number or columns[k].categorical):
                columns[k].first_number = self._quote(block, int(gaps[k].argmin()), self._slots[k])
        for k in sorted(worded):
            values[k] = self._places(block, self._slots[k])
        self._count_gaps(block, np.isnan(values))
        return values.T

    def _quote(self, block: Block, row: int, slot: int) -> str:
        cell = plain(block.columns[slot][row].as_py())
        return f"{self._sheet.where(block.lines[row], slot)}: {cell[:40]!r}"

    def _numbers(self, block: Block, slots: list[int]) -> tuple[np.ndarray, list[int]]:
        """[columns, rows], and which of the columns have words that are no gaps."""
        self._reading.use("decimal")
        mark = self._mark or "."
        cells = pa.concat_arrays([as_text(block.columns[slot]) for slot in slots])
        if self.mark in ("", "?") and pc.any(pc.match_substring(cells, ".")).as_py():
            self.mark = (
                "." if pc.any(pc.match_substring_regex(cells, _DECIMAL_POINT)).as_py() else "?"
            )
        values = plain_numbers(cells, mark, self._plain)
        rest, worded = np.flatnonzero(np.isnan(values)), list[int]()
        if len(rest):
            self._plain, words = False, as_words(cells.take(rest), str.strip)
            distinct = words.distinct.tolist()
            if not self._mark and any(map(needs_mark, distinct)):
                raise Comma
            numbers = np.array([number(word, mark) for word in distinct])
            infinite = np.array([bool(_INFINITE.fullmatch(word)) for word in distinct])
            text = np.isnan(numbers) & ~infinite & ~self._gaps.among(words)
            # A workbook's own numbers have a point, whatever its text has.
            pointed = self._sheet.unit == "row" and mark == ","
            for k in range(len(distinct)) if pointed else np.flatnonzero(text).tolist():
                if is_number(distinct[k]) and (
                    text[k] or ("." in distinct[k] and "," not in distinct[k])
                ):
                    slot, row = divmod(rest[(words.codes == k).argmax()], len(block))
                    raise InputError(
                        f"{self._sheet.where(block.lines[row], slots[slot])}: {distinct[k]} does "
                        f"not have the table's decimal mark, {mark!r}; write all alike"
                    )
            if any(re.fullmatch(r"[\d.]+(_[\d.]+)+", word) for word in distinct):
                self._reading.corrections.append("codes such as 10_19 were read as numbers")
            values[rest] = numbers[words.codes]
            worded = np.unique(rest[text[words.codes]] // len(block)).tolist()
        return self._gaps.blank_out(values).reshape(len(slots), -1), worded

    def _places(self, block: Block, slot: int) -> np.ndarray:
        column, words, place = (
            self._columns[slot],
            as_words(block.columns[slot]),
            self._reading.place,
        )
        real, places = ~self._gaps.among(words), np.full(len(words.distinct), np.nan)
        for k in np.flatnonzero(real).tolist() if not (column.declared or column.inherited) else ():
            if (word := words.distinct[k]) not in column.words:
                if is_number(word) or not column.first_word:
                    quote = self._quote(block, int((words.codes == k).argmax()), slot)
                    if is_number(word):
                        column.first_number = column.first_number or quote
                    else:
                        column.first_word = quote
                column.require_one_kind(place)
        places[real] = column.number_words(words.distinct[real].tolist(), self._sheet.file, place)
        return places[words.codes]

    def _count_gaps(self, block: Block, gaps: np.ndarray) -> None:
        if gaps.any() and self._gaps.refused:
            row, k = divmod(int(gaps.T.argmax()), len(gaps))
            raise InputError(
                f"{self._sheet.where(block.lines[row], self._slots[k])}: the value is missing or "
                f'infinite; fill it, or set {self._reading.place}.missing to "impute" or "drop"'
            )
        for column, count in zip(self._columns.values(), gaps.sum(1).tolist(), strict=True):
            column.gaps += count
