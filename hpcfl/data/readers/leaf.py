"""LEAF's JSON: `users`, `num_samples`, and `user_data` with each user's `x` and `y`."""

import contextlib
import json
from dataclasses import replace
from typing import Any

import numpy as np

from hpcfl.data.dataset import Dataset, some
from hpcfl.data.objects import without_objects
from hpcfl.data.readers.pile import Pile
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, guard
from hpcfl.data.reading import Reading
from hpcfl.data.text.strings import add_texts
from hpcfl.data.words import key
from hpcfl.errors import InputError

_TWEET_FIELDS = (5, 6)
"""Its number, date, query, user and text, and perhaps the split that it first had."""
_MARKS = ("<BOS>", "<EOS>", "<PAD>")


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
    if (text_name := reading.use("text")) is not None and key(text_name) != "x":
        raise InputError(f'{reading.place}.text: LEAF has no {text_name}; set it to "x"')
    pile, sizes, textual, names = Pile(), [], False, "xy" if reading.labelled else "x"
    for number, user in enumerate(users):
        place, samples = f"{file}: user {user}", data.pop(user)
        if not (isinstance(samples, dict) and all(isinstance(samples.get(k), list) for k in names)):
            raise InputError(f"{place} needs the lists {' and '.join(names)}; add them")
        if reading.corpus and (texts := _texts(samples, place, reading)):
            arrays, textual = {"x": add_texts(texts, f"{place}: x", reading)}, True
        else:
            arrays = {"x": _as_array(samples["x"], f"{place}: x", reading)}
        if arrays["x"].dtype.kind == "U":
            arrays["x"] = _from_text(arrays["x"], place, reading)
        if reading.labelled:
            arrays["y"] = _as_array(samples["y"], f"{place}: y", reading)
        if reading.labelled and arrays["y"].dtype.kind == "U":
            arrays["y"] = np.where(arrays["y"] == " ", "space", arrays["y"])
        sizes.append(pile.add(arrays, place))
        if counts is not None and str(counts[number]).removesuffix(".0") != str(sizes[-1]):
            raise InputError(
                f"{place} has {sizes[-1]} samples, and num_samples says {counts[number]}; mend that"
            )
    return replace(pile.by_client(str(file), users, sizes), textual=textual)


def _texts(samples: dict[str, Any], place: str, reading: Reading) -> list[str]:
    """Shakespeare's lines, Sent140's tweets or Reddit's comments. None, if `x` holds numbers."""
    x, y = samples["x"], samples.get("y")
    if all(isinstance(line, str) for line in x):
        follows = isinstance(y, list) and all(isinstance(c, str) and len(c) == 1 for c in y)
        if reading.labelled or not follows or len(y or ()) != len(x):
            return list(x)
        reading.note("each line ends with the character that is its label")
        return [line + character for line, character in zip(x, samples["y"], strict=True)]
    if all(_are_words(row) and len(row) in _TWEET_FIELDS for row in x):
        reading.note("the text is the fifth field of each sample, as in Sent140")
        return [row[4] for row in x]
    if all(isinstance(row, list) and row and all(map(_are_words, row)) for row in x):
        reading.note("each sample's words are joined with spaces, without Reddit's marks")
        return [" ".join(w for piece in row for w in piece if w not in _MARKS) for row in x]
    if any(isinstance(row, str) or _are_words(row) for row in x):
        raise InputError(f"{place}: x needs one string for each sample; save it so")
    return []


def _are_words(row: Any) -> bool:
    return isinstance(row, list) and bool(row) and all(isinstance(word, str) for word in row)


def _as_array(values: list[Any], place: str, reading: Reading) -> np.ndarray:
    try:
        return without_objects(np.array(values), place)
    except ValueError:
        remedy = "pad them" if reading.corpus else f"pad them, or {_as_text(reading)}"
        raise InputError(f"{place} has rows of different lengths; {remedy}") from None


def _as_text(reading: Reading) -> str:
    return f'for text set {reading.place}.text = "x"'


def _from_text(x: np.ndarray, place: str, reading: Reading) -> np.ndarray:
    """Numbers in quotes, or the code points of lines of one length, such as Shakespeare's."""
    with contextlib.suppress(ValueError):
        return x.astype(np.float64)
    lengths = np.char.str_len(x)
    if x.ndim != 1 or lengths.min() != lengths.max() or np.char.endswith(x, ".jpg").all():
        raise InputError(
            f"{place}: x holds file names, or text that is no lines of one length; "
            f"make it numbers, or {_as_text(reading)}"
        )
    return x.view(np.int32).reshape(len(x), -1)
