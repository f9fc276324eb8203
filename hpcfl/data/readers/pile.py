"""Data that comes in pieces."""

from collections.abc import Mapping

import numpy as np

from hpcfl.data.dataset import UNSPLIT, Arrays, Dataset, require_finite
from hpcfl.data.spool import Rows, Spool, blocks
from hpcfl.data.words import Words
from hpcfl.errors import InputError


class Pile:
    """Joins the arrays of many clients or files. `x` goes to a spool."""

    def __init__(self) -> None:
        self.spools: dict[str, Spool] = {}
        self._lists: dict[str, list[np.ndarray | Words]] = {}
        self._first: tuple[str, dict[str, tuple[int, ...]]] | None = None

    def add(self, arrays: Mapping[str, Rows], place: str, finite: bool = True) -> int:
        """Returns the number of samples. `finite` refuses NaN and infinities."""
        lengths = {name: len(array) if array.shape else 0 for name, array in arrays.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"{place} has arrays of different lengths, {lengths}; make them equal")
        if not any(lengths.values()):
            return 0
        shapes = {name: array.shape[1:] for name, array in arrays.items()}
        other, expected = self._first = self._first or (place, shapes)
        if shapes != expected:
            raise InputError(
                f"{place} has the shapes {shapes}, and {other} of {expected}; save them alike"
            )
        for name, array in arrays.items():
            if finite:
                require_finite(array, f"{place}: {name}")
            if name != "x" or array.dtype.kind not in "biuf":
                self._lists.setdefault(name, []).append(
                    array if isinstance(array, Words) else array[:]
                )
                continue
            spool = self.spools.get(name)
            dtype = array.dtype if spool is None else np.result_type(spool.dtype, array.dtype)
            earlier = [] if spool is None or spool.dtype == dtype else [spool]
            if spool is None or earlier:
                spool = self.spools[name] = Spool(shapes[name], dtype)
            for rows in (*earlier, array):
                for _, block in blocks(rows):
                    spool.append(block)
        return lengths["x"]

    def arrays(self) -> Arrays:
        return {**self.spools, **{name: _joined(v) for name, v in self._lists.items()}}

    def by_client(self, origin: str, clients: list[str], sizes: list[int]) -> Dataset:
        if not any(sizes):
            raise InputError(f"{origin} has no samples; check that it is the right file")
        arrays = self.arrays() | {"client": np.repeat(np.array(clients), sizes)}
        empty = [client for client, size in zip(clients, sizes, strict=True) if not size]
        return Dataset(origin, {UNSPLIT: arrays}, empty_clients=empty)


def _joined(pieces: list[np.ndarray | Words]) -> np.ndarray | Words:
    words = [piece for piece in pieces if isinstance(piece, Words)]
    return (
        Words.join(words) if len(words) == len(pieces) else np.concatenate([p[:] for p in pieces])
    )
