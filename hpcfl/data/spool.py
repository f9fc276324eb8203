"""Arrays that may be larger than memory, kept in nameless scratch files."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from hpcfl.data.words import Words
from hpcfl.files import home

BLOCK_BYTES = 1 << 24
_MAPPED_BYTES = 1 << 28


def scratch_file() -> IO[bytes]:
    """It has no name, so not even a kill leaves it behind. /tmp is often too small."""
    home().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=home())


class Spool:
    """Rows of one shape and type: appended in blocks, then read back in any order."""

    def __init__(self, row_shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = (0, *row_shape), np.dtype(dtype)
        self._file = scratch_file()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def append(self, block: np.ndarray) -> None:
        assert block.shape[1:] == self.shape[1:]
        self._file.write(np.ascontiguousarray(block, self.dtype).tobytes())
        self.shape = (len(self) + len(block), *self.shape[1:])

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        taken, width = np.empty((len(rows), *self.shape[1:]), self.dtype), row_bytes(self)
        if not taken.size:
            return taken
        self._file.flush()
        if len(self) * width <= _MAPPED_BYTES:
            return np.asarray(np.memmap(self._file, self.dtype, "r", 0, self.shape)[rows])
        # Pages of a memory map would count towards the job's memory; plain reads do not.
        buffer = taken.reshape(-1).view(np.uint8).data
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        stops = [*starts[1:], len(rows)]
        for start, stop, row in zip(starts, stops, rows[starts].tolist(), strict=True):
            part, offset = buffer[start * width : stop * width], row * width
            while part:
                count = os.preadv(self._file.fileno(), [part], offset)
                if not count:
                    raise OSError(f"a scratch file in {home()} was cut short")
                part, offset = part[count:], offset + count
        return taken


@dataclass(frozen=True)
class Chosen:
    """Some rows of an array, which are read only when they are asked for."""

    whole: "Rows"
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.whole.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.whole.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        return self.whole[self.rows[index]]


Rows = np.ndarray | Spool | Chosen | Words


def row_bytes(rows: Any) -> int:
    return math.prod(rows.shape[1:]) * rows.dtype.itemsize


def spans(count: int, width: int) -> Iterator[slice]:
    """Cut `count` rows of `width` bytes into blocks that are cheap to hold."""
    step = max(1, BLOCK_BYTES // max(1, width))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def blocks(rows: Any) -> Iterator[tuple[int, np.ndarray]]:
    """(first row, block) of a spool, an array or an HDF5 data set."""
    return ((span.start, rows[span]) for span in spans(len(rows), row_bytes(rows)))
