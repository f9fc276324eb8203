"""A data set as it was read, before it is partitioned."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hpcfl.data.columns import Column
from hpcfl.data.spool import Chosen, Rows, blocks
from hpcfl.data.words import Words
from hpcfl.errors import InputError

Arrays = dict[str, Rows]
UNSPLIT = "all"
"""The only split of data that has none."""
TAGS = ("client", "domain")
"""Arrays that say where a sample belongs."""
SITE = "/site"
"""An array with the client that each sample's file or folder is named for, or "" if it is common
to all. It counts only where clients or domains are asked for, and the data has no other."""
USABLE = "/usable"
"""An array that is false for the samples to drop. They keep their row numbers until then."""
LENGTH = "length"
"""The array with the number of tokens in each text."""
IGNORED = -100
"""The label of a pixel that does not count."""


@dataclass
class Dataset:
    """Named arrays for each split: `x`, `y`, and perhaps `client`, `domain` and others."""

    origin: str
    splits: dict[str, Arrays]
    images: bool | None = None
    """None where the format does not say. If true, `x` has no channel axis or has it first."""
    files: dict[str, str] = field(default_factory=dict)
    """The file of each split that has its own."""
    domains: list[str] = field(default_factory=list)
    """All the domains, where the reader has skipped those that were not asked for."""
    empty_clients: list[str] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    """A table's features."""
    roles: dict[str, str] = field(default_factory=dict)
    """What became of each of its other columns, in words."""
    label: str | None = None
    """The name of the table's label column."""
    decimal: str = ""
    """The table's decimal mark, "?" if its numbers have points that could mark thousands, or ""."""
    form: str = ""
    """How the table's file was taken apart, in words."""
    altered: bool = False
    """Whether rows with missing values, or columns that the source lacks, were left out."""
    textual: bool = False
    """Whether `x` holds the numbers of texts in the reading's corpus."""
    classes: list[str] = field(default_factory=list)
    """The names of the columns of `y`, where it has one for each class."""

    def where(self, split: str, name: str) -> str:
        suffix = "" if split == UNSPLIT else f"_{split}"
        return f"{self.files.get(split, self.origin)}: {name}{suffix}"

    def check(self, labelled: bool = True) -> None:
        """Refuse arrays that are empty, not finite, or of lengths and shapes that disagree."""
        first: dict[str, tuple[str, tuple[int, ...]]] = {}
        for split, arrays in self.splits.items():
            for name in ("x", "y") if labelled else ("x",):
                if name not in arrays:
                    raise InputError(f"{self.where(split, name)} is missing; add it")
            for name in sorted(arrays, key=lambda name: name != "x"):
                array, place = arrays[name], self.where(split, name)
                if not array.shape or 0 in array.shape:
                    raise InputError(f"{place} is empty; it needs one row for each sample")
                if len(array) != len(arrays["x"]):
                    raise InputError(
                        f"{place} has {len(array)} rows for {len(arrays['x'])} samples in x; "
                        "every array needs one row for each sample"
                    )
                if array.dtype.kind not in ("biuf" if name == "x" else "biufUS"):
                    raise InputError(f"{place} holds {array.dtype}; save it as real numbers")
                other, shape = first.setdefault(name, (split, array.shape[1:]))
                if name not in ("y", *TAGS) and shape != array.shape[1:]:
                    raise InputError(
                        f"{place} has samples of shape {array.shape[1:]}, and {name}_{other} of "
                        f"shape {shape}; save them alike"
                    )
                if not (name == "x" and self.columns):
                    require_finite(array, place)

    def drop_unusable(self) -> str:
        """Returns how many samples went from each split, in words."""
        dropped, lost = [], list[str]()
        for split, arrays in self.splits.items():
            if USABLE in arrays and not (usable := arrays.pop(USABLE)[:]).all():
                gaps = sorted(self.columns, key=lambda column: -column.gaps)
                most = some([f"{c.name} ({c.gaps:,})" for c in gaps if c.gaps], 5)
                kind = "" if split == UNSPLIT else f" {split}"
                if not usable.any():
                    tags = f"its {'text, ' * self.textual}label or owner"
                    raise InputError(
                        f"{self.origin}: every{kind} row has a missing value, most often in "
                        f"{most or tags}; impute them, or ignore those columns"
                    )
                self.splits[split], self.altered = chosen_rows(arrays, np.flatnonzero(usable)), True
                if split in (UNSPLIT, "train"):
                    owners = "client" if "client" in arrays else SITE
                    self.empty_clients += _lost(arrays.get(owners), usable)
                    lost += [
                        *self.empty_clients,
                        *(f"the class {y}" for y in _lost(arrays.get("y"), usable)),
                    ]
                dropped.append(f"{(~usable).sum():,} of {len(usable):,}{kind}")
        return ", ".join(dropped) + f"; none is left of {some(lost)}" * bool(lost)


def _lost(column: Rows | None, kept: np.ndarray) -> list[str]:
    if not isinstance(column, Words):
        return []
    left = {"", *column.distinct[np.unique(column.codes[kept])].tolist()}
    return sorted({*column.distinct[np.unique(column.codes)].tolist()} - left)


def chosen_rows(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {
        name: Words(a.distinct, a.codes[rows]) if isinstance(a, Words) else Chosen(a, rows)
        for name, a in arrays.items()
    }


def require_finite(array: Rows, place: str) -> None:
    if array.dtype.kind == "f":
        for start, block in blocks(array):
            finite = np.isfinite(block).reshape(len(block), -1).all(1)
            if not finite.all():
                row = start + finite.argmin()
                raise InputError(
                    f"{place}, row {row} (from 0), is NaN or infinite; drop or fill it"
                )


def some(names: Sequence[object], most: int = 10) -> str:
    """The first few of a list, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
