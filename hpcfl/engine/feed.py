"""Batches for a stack: their order under the run's options, and their way to the device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hpcfl.clock import Clock
from hpcfl.data.inputs import LENGTH, Inputs
from hpcfl.data.store import Split
from hpcfl.engine.batch_order import BatchOrder, Window
from hpcfl.engine.hardware import Hardware
from hpcfl.engine.options import ClientOptions
from hpcfl.keys import generator
from hpcfl.parts.views import Batch


def step_counts(sizes: np.ndarray, options: ClientOptions) -> np.ndarray:
    if options.steps:
        return np.full(len(sizes), options.steps)
    return options.epochs * -(-sizes // batch_sizes(sizes, options))


def batch_sizes(sizes: np.ndarray, options: ClientOptions) -> np.ndarray:
    return sizes if options.batch_size == "full" else np.minimum(sizes, options.batch_size)


class Feed:
    """One split. On a GPU it is held there whole, as stored, if it takes a small enough part."""

    def __init__(self, split: Split, inputs: Inputs, hardware: Hardware, clock: Clock) -> None:
        self.split, self._inputs, self.hardware, self._clock = split, inputs, hardware, clock
        self._resident: dict[str, Tensor] = {}
        device = hardware.device
        if device.type == "cuda" and split.nbytes < torch.cuda.mem_get_info(device)[0] // 4:
            self.hold_on_device()

    def hold_on_device(self) -> None:
        pieces = np.array_split(np.arange(len(self.split)), 1 + (self.split.nbytes >> 28))
        for name in self.split.names:
            self._resident[name] = torch.cat([self.put(self.split.take(name, p)) for p in pieces])

    def put(self, array: np.ndarray) -> Tensor:
        """Copy to the device without making the host wait for it."""
        tensor, device = torch.from_numpy(array), self.hardware.device
        if device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=True)

    def samples(self, rows: np.ndarray, draws: np.ndarray | None = None) -> dict[str, Tensor]:
        """The arrays of some rows, with `x` as the model takes it."""
        if self._resident:
            index = self.put(rows)
            arrays = {name: array[index] for name, array in self._resident.items()}
        else:
            arrays = {name: self.put(self.split.take(name, rows)) for name in self.split.names}
        if self._inputs.ragged and self._inputs.trims:
            arrays["x"] = arrays["x"][:, : self.split.take(LENGTH, rows).max()].contiguous()
        dtype, on_device = self.hardware.dtype, None if draws is None else self.put(draws)
        stored = arrays.pop("x")
        samples = {"x": self._inputs(stored, dtype, on_device, self.hardware.native)}
        for name, values in arrays.items():
            values = self._inputs.follow(name, values, stored.shape[2:], on_device)
            if values.dtype != torch.bool:  # Masks and sets of labels are stored narrow.
                values = values.to(dtype if values.is_floating_point() else torch.int64)
            samples[name] = values
        return samples

    def training(
        self, clients: np.ndarray, steps: np.ndarray, options: ClientOptions, seed: int, round: int
    ) -> BatchOrder:
        """Each epoch is a new shuffle, keyed by the client; `steps` cuts the same stream short."""
        sizes, starts = self.split.sizes[clients], self.split.offsets[clients]

        def keyed(purpose: str) -> list[np.random.Generator]:
            return [generator(seed, purpose, round, client) for client in clients.tolist()]

        draws = keyed("augmentation") if self._inputs.augments else None
        return BatchOrder(
            starts, sizes, batch_sizes(sizes, options), steps, keyed("batches"), draws
        )

    def measuring(self, clients: np.ndarray, options: ClientOptions, at_least: int) -> BatchOrder:
        """Every sample once, in stored order, in batches of the training size or `at_least`."""
        sizes, starts = self.split.sizes[clients], self.split.offsets[clients]
        width = max(batch_sizes(sizes, options).max(), min(at_least, sizes.max()))
        return BatchOrder(starts, sizes, np.minimum(sizes, width), -(-sizes // width))

    def batches(self, order: BatchOrder) -> Iterator[Batch]:
        for window in order.windows():
            yield from self._batches(window)

    def _batches(self, window: Window) -> Iterator[Batch]:
        all_counts = self.put(window.counts).to(self.hardware.dtype)
        for step, counts in enumerate(window.counts):
            with self._clock.section("data"):
                clients, width = int(np.count_nonzero(counts)), int(counts.max())
                rows = window.rows[step, :clients, :width]
                if self._inputs.ragged:  # So padding changes neither the longest nor the shortest.
                    rows = np.where(np.arange(width) < counts[:clients, None], rows, rows[:, :1])
                draws = window.draws
                if draws is not None:
                    draws = draws[step, :clients, :width].reshape(-1, 3)
                arrays = self.samples(rows.reshape(-1), draws)
                arrays = {name: a.unflatten(0, (clients, width)) for name, a in arrays.items()}
                real, mask = all_counts[step, :clients], None
                if counts[:clients].min() < width:
                    mask = torch.arange(width, device=real.device) < real[:, None]
            yield Batch(arrays, real, mask)

    def class_counts(self, clients: np.ndarray, classes: int) -> np.ndarray:
        """[clients, classes]"""
        sizes = self.split.sizes[clients]
        owners = np.repeat(np.arange(len(clients)), sizes)
        rows = (
            np.arange(len(owners)) + (self.split.offsets[clients] - sizes.cumsum() + sizes)[owners]
        )
        cells = owners * classes + self.split.take("y", rows)
        return np.bincount(cells, minlength=len(clients) * classes).reshape(-1, classes)
