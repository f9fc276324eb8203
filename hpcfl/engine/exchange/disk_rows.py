"""Clients' states in a scratch file, for when they do not fit in memory."""

import tempfile
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import numpy as np


class DiskRows(MutableMapping[int, np.ndarray]):
    """Rows of bytes, all of one length, by client number.

    The file has no name, so it goes when it is closed or the process ends, however that happens.
    It is not mapped: a map counts against a limit on memory, and a full disk would be a crash.
    """

    def __init__(self, folder: Path, length: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, prefix=".clients-")  # noqa: SIM115
        self._length = length
        self._places: dict[int, int] = {}
        self._free: list[int] = []

    def __getitem__(self, client: int) -> np.ndarray:
        self._file.seek(self._places[client] * self._length)
        row = np.empty(self._length, np.uint8)
        if self._file.readinto(row.data) != self._length:
            raise OSError(f"the scratch file has lost the state of client {client}")
        return row

    def __setitem__(self, client: int, row: np.ndarray) -> None:
        if client not in self._places:
            self._places[client] = self._free.pop() if self._free else len(self._places)
        self._file.seek(self._places[client] * self._length)
        self._file.write(row.data)

    def __delitem__(self, client: int) -> None:
        self._free.append(self._places.pop(client))

    def __contains__(self, client: object) -> bool:
        return client in self._places

    def __iter__(self) -> Iterator[int]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def close(self) -> None:
        self._file.close()
