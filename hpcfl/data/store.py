"""A store: a folder of HDF5 shards with a manifest, read-only once it is built."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcfl.errors import InputError

FORMAT = 1
SHARD_BYTES = 1 << 30


class Split:
    """One split's samples, sorted by client. Client k has rows `offsets[k]:offsets[k + 1]`."""

    def __init__(self, paths: list[Path]) -> None:
        self._shards: list[dict[str, np.ndarray]] = []
        sizes, rows = [], []
        for path in paths:
            with h5py.File(path, "r", locking=False) as file:
                sizes.append(np.diff(file["offsets"][:]))
                self._shards.append({k: _map(path, v) for k, v in file.items() if k != "offsets"})
            rows.append(sizes[-1].sum())
        self.sizes: np.ndarray = np.concatenate(sizes)
        self.offsets: np.ndarray = np.concatenate([[0], np.cumsum(self.sizes)])
        self.names = tuple(self._shards[0])
        self.nbytes = sum(array.nbytes for shard in self._shards for array in shard.values())
        self._starts = np.concatenate([[0], np.cumsum(rows)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A copy of the given rows of one array. `rows` is flat, in any order."""
        first = self._shards[0][name]
        if len(self._shards) == 1:
            return first.take(rows, axis=0)
        taken = np.empty((len(rows), *first.shape[1:]), first.dtype)
        shards = np.searchsorted(self._starts, rows, side="right") - 1
        for shard in np.unique(shards):
            here = shards == shard
            taken[here] = self._shards[shard][name][rows[here] - self._starts[shard]]
        return taken


class Store:
    """The splits `train` and `test`, and where they exist `validation` and `client_test`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads((path / "manifest.json").read_text())
            if manifest["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer hpcfl; upgrade to read it")
            self.splits = {
                split: Split([path / name for name in names])
                for split, names in manifest["splits"].items()
            }
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"the store {path} is damaged ({error}); delete that folder and it is built again"
            ) from None
        self.images: bool = manifest["images"]
        self.classes: list[Any] | None = manifest["classes"]
        self.shapes: dict[str, tuple[int, ...]] = {
            name: tuple(shape) for name, shape in manifest["shapes"].items()
        }


def write_split(
    folder: Path, split: str, arrays: Mapping[str, np.ndarray], rows: np.ndarray, sizes: np.ndarray
) -> list[str]:
    """Write `rows`, which are sorted by client, as shards of whole clients."""
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    row_bytes = sum(array[0].nbytes for array in arrays.values())
    shard_of_client = offsets[:-1] * row_bytes // SHARD_BYTES
    names = []
    for number, shard in enumerate(np.unique(shard_of_client)):
        clients = np.flatnonzero(shard_of_client == shard)
        bounds = offsets[clients[0] : clients[-1] + 2]
        names.append(f"{split}-{number:05d}.h5")
        with h5py.File(folder / names[-1], "w", locking=False) as file:
            file.create_dataset("offsets", data=bounds - bounds[0], track_times=False)
            for name, array in arrays.items():
                data = array[rows[bounds[0] : bounds[-1]]]
                file.create_dataset(name, data=data, track_times=False)
    return names


def _map(path: Path, array: h5py.Dataset) -> np.ndarray:
    """A memory map reads scattered rows many times faster than h5py does."""
    offset = array.id.get_offset()
    if offset is None:
        return array[:]
    return np.asarray(np.memmap(path, array.dtype, "r", offset, array.shape))
