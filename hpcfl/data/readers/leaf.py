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
    names = "xy" if reading.labelled else "x"
    for user, samples in data.items():
        if not (isinstance(samples, dict) and all(isinstance(samples.get(k), list) for k in names)):
            raise InputError(f"{file}: user {user} needs the lists {' and '.join(names)}; add them")
    if reading.only_text:
        _append_next_characters(list(data.values()), reading)
    pile, sizes, textual = Pile(), [], set[bool]()
    for number, user in enumerate(users):
        place, samples = f"{file}: user {user}", data.pop(user)
        texts = _texts(samples["x"], place, reading) if reading.corpus else []
        textual.update([bool(texts)] if samples["x"] else [])
        if len(textual) > 1:
            raise InputError(f"{place}: only some users' x holds text; save them alike")
        if texts:
            arrays = {"x": add_texts(texts, f"{place}: x", reading)}
        else:
            arrays = {"x": _as_array(samples["x"], f"{place}: x", reading)}
        if arrays["x"].dtype.kind == "U":
            arrays["x"] = _from_text(arrays["x"], place, reading)
        if reading.labels.kind == "sets":  # Lists may differ in length, so they become cells.
            cells = [y if isinstance(y, str) else json.dumps(y) for y in samples["y"]]
            if "null" in cells:
                raise InputError(f"{place}: y has a null; for a sample of no class, write []")
            arrays["y"] = np.array(cells, str)
        elif reading.labelled:
            arrays["y"] = _as_array(samples["y"], f"{place}: y", reading)
        if reading.labels.kind == "as given" and arrays["y"].dtype.kind == "U":
            arrays["y"] = np.where(arrays["y"] == " ", "space", arrays["y"])
        sizes.append(pile.add(arrays, place))
        if counts is not None and str(counts[number]).removesuffix(".0") != str(sizes[-1]):
            raise InputError(
                f"{place} has {sizes[-1]} samples, and num_samples says {counts[number]}; mend that"
            )
    return replace(pile.by_client(str(file), users, sizes), textual=True in textual)


def _append_next_characters(users: list[dict[str, Any]], reading: Reading) -> None:
    """Shakespeare's lines have one length, and each one's label is the character after it."""

    def lengths(name: str) -> set[int]:
        return {len(v) if isinstance(v, str) else 0 for user in users for v in user[name]}

    paired = all(isinstance(u.get("y"), list) and len(u["y"]) == len(u["x"]) for u in users)
    if paired and lengths("y") == {1} and len(sizes := lengths("x")) == 1 and 0 not in sizes:
        reading.note("each line ends with the character that is its label")
        for user in users:
            user["x"] = [line + last for line, last in zip(user["x"], user["y"], strict=True)]


def _texts(x: list[Any], place: str, reading: Reading) -> list[str]:
    """Shakespeare's lines, Sent140's tweets or Reddit's comments. None, if `x` holds numbers."""
    if all(isinstance(line, str) for line in x):
        return x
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
