"""LEAF's JSON: `users`, `num_samples`, and `user_data` with each user's `x` and `y`."""

import contextlib
import json
from typing import Any

import numpy as np

from hpcfl.data.dataset import Dataset, some
from hpcfl.data.objects import without_objects
from hpcfl.data.readers.pile import Pile
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, guard
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError


def read_leaf(file: File, reading: Reading) -> Dataset:
    with guard(file, RecursionError), open_text(file) as text:
        content = json.load(text)
    data = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(data, dict):
        raise InputError(f"{file} has no user_data; JSON data must be in LEAF's layout")
    users, counts = content.get("users", list(data)), content.get("num_samples")
    if not isinstance(users, list) or not isinstance(counts, list | None):
        raise InputError(f"{file}: users and num_samples must be lists; save it again")
    users = [str(user) for user in users]
    if odd := sorted(set(users) ^ data.keys()):
        raise InputError(f"{file}: users and user_data disagree about {some(odd)}; mend that")
    if len(users) != len(data) or (counts is not None and len(counts) != len(users)):
        raise InputError(f"{file}: users and num_samples must list each user once; mend that")
    pile, sizes = Pile(), []
    for number, user in enumerate(users):
        place, samples = f"{file}: user {user}", data.pop(user)
        if not (isinstance(samples, dict) and all(isinstance(samples.get(k), list) for k in "xy")):
            raise InputError(f"{place} needs the lists x and y; add them")
        arrays = {name: _as_array(samples[name], f"{place}: {name}") for name in "xy"}
        if arrays["x"].dtype.kind == "U":
            arrays["x"] = _from_text(arrays["x"], place)
        if arrays["y"].dtype.kind == "U":
            arrays["y"] = np.where(arrays["y"] == " ", "space", arrays["y"])
        sizes.append(pile.add(arrays, place))
        if counts is not None and str(counts[number]).removesuffix(".0") != str(sizes[-1]):
            raise InputError(
                f"{place} has {sizes[-1]} samples, and num_samples says {counts[number]}; mend that"
            )
    return pile.by_client(str(file), users, sizes)


def _as_array(values: list[Any], place: str) -> np.ndarray:
    try:
        return without_objects(np.array(values), place)
    except ValueError:
        raise InputError(f"{place} has rows of different lengths; pad them") from None


def _from_text(x: np.ndarray, place: str) -> np.ndarray:
    """Numbers in quotes, or the code points of lines of one length, such as Shakespeare's."""
    with contextlib.suppress(ValueError):
        return x.astype(np.float64)
    lengths = np.char.str_len(x)
    if x.ndim != 1 or lengths.min() != lengths.max() or np.char.endswith(x, ".jpg").all():
        raise InputError(
            f"{place}: x holds file names, or text that is no lines of one length; make it numbers"
        )
    return x.view(np.int32).reshape(len(x), -1)
