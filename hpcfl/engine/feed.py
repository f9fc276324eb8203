"""Batches for a stack: which rows each client reads at each step, and their way to the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpcfl.clock import Clock
from hpcfl.data.inputs import Inputs
from hpcfl.data.store import Split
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


@dataclass(frozen=True)
class BatchOrder:
    """Clients come in order of falling size, so those still training are always the first few."""

    rows: np.ndarray
    """[steps, clients, samples]. Padding repeats the client's first row."""
    counts: np.ndarray
    """[steps, clients]: the real samples, and 0 once a client has finished."""
    draws: np.ndarray | None = None
    """[steps, clients, samples, 3], for augmentation."""


class Feed:
    """One split. On a GPU it is held there whole, as stored, if it takes a small enough part."""

    def __init__(self, split: Split, inputs: Inputs, hardware: Hardware, clock: Clock) -> None:
        self.split, self._inputs, self._hardware, self._clock = split, inputs, hardware, clock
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
        tensor, device = torch.from_numpy(array), self._hardware.device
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
        dtype, on_device = self._hardware.dtype, None if draws is None else self.put(draws)
        x = self._inputs(arrays.pop("x"), dtype, on_device, self._hardware.native)
        return {"x": x} | {
            k: v.to(dtype) if v.is_floating_point() else v for k, v in arrays.items()
        }

    def training(
        self, clients: np.ndarray, steps: np.ndarray, options: ClientOptions, seed: int, round: int
    ) -> BatchOrder:
        """Each epoch is a new shuffle, keyed by the client; `steps` cuts the same stream short."""
        sizes = self.split.sizes[clients]
        widths = batch_sizes(sizes, options)
        rows = np.full((steps.max(), len(clients), widths.max()), -1)
        draws = np.zeros((*rows.shape, 3)) if self._inputs.augments else None
        for k, (client, size, width, count) in enumerate(
            zip(clients.tolist(), sizes.tolist(), widths.tolist(), steps.tolist(), strict=True)
        ):
            rng, per_epoch = generator(seed, "batches", round, client), -(-size // width)
            order = np.full((-(-count // per_epoch), per_epoch * width), -1)
            for epoch in order:
                epoch[:size] = rng.permutation(size)
            rows[:count, k, :width] = order.reshape(-1, width)[:count]
            if draws is not None:
                rng = generator(seed, "augmentation", round, client)
                draws[:count, k, :width] = rng.random((count, width, 3))
        return self._order(clients, rows, draws)

    def measuring(self, clients: np.ndarray, options: ClientOptions, at_least: int) -> BatchOrder:
        """Every sample once, in stored order, in batches of the training size or `at_least`."""
        sizes = self.split.sizes[clients]
        width = max(batch_sizes(sizes, options).max(), min(at_least, sizes.max()))
        places = np.arange(-(-sizes.max() // width) * width).reshape(-1, 1, width)
        return self._order(clients, np.where(places < sizes[:, None], places, -1), None)

    def batches(self, order: BatchOrder) -> Iterator[Batch]:
        all_counts = self.put(order.counts).to(self._hardware.dtype)
        for step, counts in enumerate(order.counts):
            with self._clock.section("data"):
                clients, width = int(np.count_nonzero(counts)), int(counts.max())
                rows = order.rows[step, :clients, :width].reshape(-1)
                draws = order.draws
                if draws is not None:
                    draws = draws[step, :clients, :width].reshape(-1, 3)
                arrays = self.samples(rows, draws)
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

    def _order(
        self, clients: np.ndarray, places: np.ndarray, draws: np.ndarray | None
    ) -> BatchOrder:
        rows = places.clip(min=0) + self.split.offsets[clients][:, None]
        return BatchOrder(rows, (places >= 0).sum(2), draws)
