"""Clients that are given as lists of row numbers."""

import json
from typing import Any

import numpy as np

from hpcfl.data.dataset import UNSPLIT, Dataset, chosen_rows
from hpcfl.data.readers.arrays import load_npy, load_npz
from hpcfl.data.readers.conventions import SPLITS, suffix_of
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, guard
from hpcfl.data.reading import Reading
from hpcfl.data.words import Words
from hpcfl.errors import InputError


def give_rows_to_clients(dataset: Dataset, reading: Reading) -> None:
    """Adds `client` to the splits that the lists are for, and marks the rows in no list."""
    given, option = reading.options.client_rows, f"{reading.place}.client_rows"
    if any("client" in arrays for arrays in dataset.splits.values()):
        raise InputError(
            f"{option}: {dataset.origin} names its clients already; remove it, or leave those "
            f"names out with {reading.place}.ignore"
        )
    where = given if isinstance(given, str) else option
    lists = _by_split(_load(File(given)) if isinstance(given, str) else given, where)
    total = sum(len(arrays["x"]) for arrays in dataset.splits.values())
    if UNSPLIT in dataset.splits:
        whole = dataset.splits.pop(UNSPLIT)
        _owners(_merged(lists), len(whole["x"]), where, "data")
        dataset.splits = (
            {UNSPLIT: whole} if list(lists) == ["train"] else dict.fromkeys(lists, whole)
        )
    for name, clients in lists.items():
        split = UNSPLIT if UNSPLIT in dataset.splits else name
        if split not in dataset.splits:
            raise InputError(f"{where} has {name} rows, and the data no such split; remove them")
        arrays = dict(dataset.splits[split])
        owners = _owners(clients, len(arrays["x"]), where, f"{name} split")
        arrays["client"] = Words(np.array(list(clients)), owners)
        dataset.splits[split] = chosen_rows(arrays, np.flatnonzero(owners >= 0))
        if name == "train":
            dataset.empty_clients = [client for client, rows in clients.items() if not len(rows)]
    if left := total - sum(len(arrays["x"]) for arrays in dataset.splits.values()):
        reading.note(f"{left:,} samples are in no list of {option}, and are left out")


def _load(file: File) -> Any:
    suffix = suffix_of(file.name)
    if suffix in (".npy", ".npz"):
        return load_npy(file) if suffix == ".npy" else load_npz(file)
    if suffix != ".json":
        raise InputError(f"{file}: row numbers are read from .json, .npy and .npz; save it as one")
    with guard(file, RecursionError), open_text(file) as text:
        return json.load(text)


def _entries(value: Any, where: str) -> dict[str, Any]:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, dict) and value:
        return {str(name): item for name, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray) and len(value):
        return {str(number): item for number, item in enumerate(value)}
    raise InputError(f"{where} needs a list of row numbers for each client, in a list or by name")


def _by_split(content: Any, where: str) -> dict[str, dict[str, np.ndarray]]:
    """From `{client: rows}`, `{client: {split: rows}}` or `{split: {client: rows}}`."""
    outer, lists = _entries(content, where), dict[str, dict[str, np.ndarray]]()
    if "data_indices" in outer:  # As FL-bench has them.
        outer = _entries(outer["data_indices"], where)
    if outer.keys() <= SPLITS.keys():
        found = [(s, c, rows) for s in outer for c, rows in _entries(outer[s], where).items()]
    else:
        inner = {c: v if isinstance(v, dict) else {"train": v} for c, v in outer.items()}
        found = [(s, c, rows) for c in inner for s, rows in inner[c].items()]
    for split, client, given in found:
        rows = given.tolist() if isinstance(given, np.ndarray) else given
        whole = isinstance(rows, list | tuple | set) and all(map(_is_whole, rows))
        if split not in SPLITS or not whole:
            raise InputError(
                f"{where}: client {client} needs a list of whole numbers, or such lists under "
                f"train, validation and test; got {str(given)[:40]} for {split}"
            )
        lists.setdefault(SPLITS[split], {})[client] = np.array(list(rows), np.int64)
    return {split: own for split, own in lists.items() if any(map(len, own.values()))} or {
        "train": {}
    }


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**53 and value % 1 == 0


def _merged(lists: dict[str, dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {f"{c} ({split})": rows for split, own in lists.items() for c, rows in own.items()}


def _owners(clients: dict[str, np.ndarray], count: int, where: str, of: str) -> np.ndarray:
    """Each row's place among the clients, or -1."""
    if not clients:
        raise InputError(f"{where} lists no rows; check that it is the right file")
    rows, names = np.concatenate(list(clients.values())), list(clients)
    places = np.repeat(np.arange(len(names)), list(map(len, clients.values())))
    if (outside := (rows < 0) | (rows >= count)).any():
        raise InputError(
            f"{where}: client {names[places[outside.argmax()]]} has row {rows[outside.argmax()]}, "
            f"and the {of} has the rows 0 to {count - 1}; number them from 0, within each split"
        )
    if (twice := np.bincount(rows) > 1).any():
        holders = " and ".join(names[place] for place in places[rows == twice.argmax()][:2])
        raise InputError(f"{where}: row {twice.argmax()} is listed for {holders}; list it once")
    owners = np.full(count, -1)
    owners[rows] = places
    return owners
