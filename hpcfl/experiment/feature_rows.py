"""Samples whose features are kept, a row for each, so that a head trains without the model."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from hpcfl.parts.tasks import Samples


@dataclass(frozen=True)
class FeatureRows:
    arrays: Samples
    """The samples' arrays, with the features in the place of `x`."""
    places: np.ndarray
    """Where these samples are among those that `read` knows."""
    read: Callable[[np.ndarray], Samples]
    put: Callable[[np.ndarray], Tensor]
    """Moves an index to the device."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, some: np.ndarray | slice) -> "FeatureRows":
        index = some if isinstance(some, slice) else self.put(some)
        arrays = {name: array[index] for name, array in self.arrays.items()}
        return FeatureRows(arrays, self.places[some], self.read, self.put)

    @property
    def features(self) -> Tensor:
        return self.arrays["x"]

    def samples(self) -> Samples:
        """For a task, which gets the model's input if it asks for `x`."""
        return _WithInput(self.arrays, lambda: self.read(self.places))

    def in_float64(self, features: Tensor) -> "FeatureRows":
        """With these features in the place of its own."""
        arrays = in_float64({**self.arrays, "x": features})
        return replace(self, arrays=arrays, read=lambda places: in_float64(self.read(places)))

    def pieces(self, size: int) -> Iterator["FeatureRows"]:
        return (self[at : at + size] for at in range(0, len(self), size))


def in_float64(samples: Samples) -> Samples:
    """Some losses refuse labels of another precision than the outputs'."""
    return {name: a.double() if a.is_floating_point() else a for name, a in samples.items()}


class _WithInput(Mapping[str, Tensor]):
    def __init__(self, kept: Samples, read: Callable[[], Samples]) -> None:
        self._kept, self._read = kept, functools.cache(read)

    def __getitem__(self, name: str) -> Tensor:
        return (self._read() if name == "x" else self._kept)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)
