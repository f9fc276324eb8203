"""The columns that describe images, in a table beside them or in Parquet with them."""

import math
from collections.abc import Sequence

import numpy as np

from hpcfl.data.dataset import some
from hpcfl.data.options import listed
from hpcfl.data.readers.conventions import ROLES, SPLITS
from hpcfl.data.reading import Reading
from hpcfl.data.words import Words, key
from hpcfl.errors import InputError
from hpcfl.options import suggest

_USUAL = {
    "label": ROLES["y"],
    "client": ROLES["client"],
    "domain": ROLES["domain"],
    "split": ("split",),
}


def ignored(reading: Reading) -> set[str]:
    return {key(name) for name in listed(reading.options.ignore)}


def wanted(role: str, reading: Reading) -> Sequence[str]:
    """The keys of the names that the column of this role may have."""
    given = getattr(reading.options, role) if role in ("label", "client") else None
    return _USUAL[role] if given is None else list(map(key, listed(given)))


def find_column(role: str, names: list[str], file: object, reading: Reading) -> int | None:
    keys, usual = [key(name) for name in names], wanted(role, reading)
    left_out = ignored(reading)
    found = [k for k, name in enumerate(keys) if name in usual and name not in left_out]
    found = [k for k in found if keys[k] == usual[0]] or found
    if len(found) > 1:
        remedy = "rename one" if keys[found[0]] == keys[found[1]] else f"set {reading.place}.{role}"
        could = " or ".join(names[k] for k in found)
        raise InputError(f"{file}: the {role} column could be {could}; {remedy}")
    return found[0] if found else None


def require_named_columns(names: list[str], files: str, reading: Reading, but: str = "") -> None:
    """Each column that an option names is in one of the files at least."""
    names = list(dict.fromkeys(filter(None, names)))
    for option in ("label", "client", "ignore"):
        for name in listed(reading.use(option)) if option != but else ():
            if key(name) not in map(key, names):
                raise InputError(
                    f"{reading.place}.{option}: there is no column {name} in {files}; "
                    f"{suggest(str(name), names)}"
                )


def no_label_column(names: list[str], files: str, reading: Reading) -> InputError:
    return InputError(
        f"{files}: it is not clear which column holds the images' labels, of "
        f"{some(list(dict.fromkeys(filter(None, names))), 20)}; name it as {reading.place}.label"
    )


def without_gaps(cells: list[str], reading: Reading) -> list[str]:
    """Each missing value becomes empty."""
    from hpcfl.data.readers.tables.cells import Gaps  # Lists are read without pyarrow.

    words = Words.of(np.array(cells, str))
    return list(np.where(Gaps(reading).among(words), "", words.distinct)[words.codes].tolist())


def as_number(cell: str, place: str, reading: Reading) -> float:
    from hpcfl.data.readers.tables.numbers import number

    mark = reading.use("decimal")
    if mark == "auto" and "," in cell:
        remedy = f'set {reading.place}.decimal = ","'
    elif math.isfinite(value := number(cell, "." if mark == "auto" else mark)):
        return value
    else:
        remedy = "mend it"
    raise InputError(f"{place}: the task needs a number, got {cell!r}; {remedy}")


def as_split(cell: str, place: str, reading: Reading) -> str:
    if cell.lower() not in SPLITS:
        raise InputError(
            f"{place}: needs train, validation or test, got {cell!r}; mend it, or leave the "
            f"column out with {reading.place}.ignore"
        )
    return SPLITS[cell.lower()]


def drop_or_refuse(fault: str, remedy: str, reading: Reading) -> None:
    """Returns only if the row is to be dropped. Images, labels and owners are never imputed."""
    if reading.missing == "refuse":
        raise InputError(f'{fault}; {remedy}, or set {reading.place}.missing = "drop"')


def note_dropped(count: int, first: str, reading: Reading) -> None:
    if reading.options.client_rows is not None:
        raise InputError(
            f"{first}, and dropping rows would move those of {reading.place}.client_rows; mend it"
        )
    reading.note(f"{count:,} row(s) are dropped; the first is {first}")
