"""Combine what clients send, so that the result does not depend on which rank added what.

Sums are kept as int64 with 40 fractional bits, where the order of addition cannot matter.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hpcfl.algorithms.vector import Vector, as_rows, from_rows
from hpcfl.algorithms.views import Value
from hpcfl.clock import Clock
from hpcfl.engine.hardware import Hardware
from hpcfl.errors import DivergedError
from hpcfl.mpi.world import World

_ONE = 2.0**40
_LIMIT = 2.0**62
_BLOCK = 1 << 16
"""Coordinates converted at a time on a CPU, so that the temporaries stay in its cache."""


@dataclass(frozen=True)
class Slot:
    """The form of one named value. A rank without clients learns it from the others."""

    kind: str
    """`sum`; `wide`, a sum with a second word for the whole part; or `max`."""
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    is_vector: bool

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)


@dataclass
class Combined:
    values: dict[str, Value] = field(default_factory=dict)
    scalars: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """Client numbers in order, and a value for each."""
    sent_bytes: int = 0
    flags: list[bool] = field(default_factory=list)
    """Whether any rank raised each."""


class NotRepresentable(Exception):
    """A value that one client produced. The arguments are the client and the reason."""


class Tally:
    """One rank's running totals for one pass over the cohort."""

    def __init__(self, hardware: Hardware, known: dict[str, Slot]) -> None:
        self._device, self._dtype = hardware.device, hardware.dtype
        self._known = known
        self._slots: dict[str, Slot] = {}
        self._totals: dict[str, Tensor] = {}
        self._scalars: dict[str, list[tuple[np.ndarray, Tensor]]] = defaultdict(list)
        self.sent_bytes = 0
        self.fault: tuple[int, str] | None = None

    @torch.no_grad()
    def add(
        self, name: str, value: Value, weights: Tensor, clients: np.ndarray, room: float, wide: bool
    ) -> None:
        """Add the clients' weighted sum. `room` is their share of the range: all shares make 1.

        A part of a vector with one row for several clients is their weighted sum already.
        """
        total = self._total(name, value, "wide" if wide else "sum")
        size, start, peaks = self._slots[name].size, 0, []
        scaled = weights * _ONE
        for tensor in _tensors(value).values():
            rows = as_rows(tensor)
            if wide:
                exact = weights.double() @ rows.double()
                whole = exact.round()
                peaks.append(whole.abs().amax())
                total[start : start + len(whole)] += ((exact - whole) * _ONE).round().long()
                total[size + start : size + start + len(whole)] += whole.long()
                start += len(whole)
                continue
            factors = scaled.to(rows.dtype) if len(rows) == len(clients) > 1 else None
            factor = scaled[0] if len(clients) == 1 else _ONE
            for block in rows.split(_BLOCK if rows.is_cpu else rows.shape[1], dim=1):
                fixed = block[0] * factor if factors is None else factors @ block
                peaks.extend(fixed.aminmax())
                total[start : start + len(fixed)] += fixed.round_().long()
                start += len(fixed)
        # A NaN casts silently, so the total is used only if this holds.
        if peaks and not torch.stack(peaks).abs().max() <= _LIMIT * room:
            raise _blame(name, value, clients)

    @torch.no_grad()
    def maximum(self, name: str, value: Value, clients: np.ndarray) -> None:
        total = self._total(name, value, "max")
        largest = torch.cat([as_rows(t).double().amax(0) for t in _tensors(value).values()])
        if not largest.isfinite().all():
            raise _blame(name, value, clients)
        torch.maximum(total, largest, out=total)

    def record(self, name: str, values: Tensor, clients: np.ndarray) -> None:
        self._scalars[name].append((clients, values.detach().to(torch.float64, copy=True)))

    def combine(self, world: World, clock: Clock, round: int, flags: list[bool]) -> Combined:
        """The collectives. Every rank gets the same result, or raises the same error."""
        news = {name: slot for name, slot in self._slots.items() if self._known.get(name) != slot}
        scalars = {
            name: _joined([(clients, values.cpu().numpy()) for clients, values in pieces])
            for name, pieces in self._scalars.items()
        }
        with clock.section("waiting"):
            world.wait()
        with clock.section("communication"):
            notes = world.gather((news, list(self._slots), scalars, self.sent_bytes))
            combined = Combined(sent_bytes=sum(note[3] for note in notes))
            for note in notes:
                self._known.update(note[0])
            for name in sorted({name for note in notes for name in note[2]}):
                combined.scalars[name] = _joined([n[2][name] for n in notes if name in n[2]])
            names = sorted({name for note in notes for name in note[1]})
            maxima = [name for name in names if self._known[name].kind == "max"]
            sums = [name for name in names if name not in maxima]

            raised = torch.tensor([self.fault is not None, *flags], dtype=torch.float64)
            packed = torch.cat([raised.to(self._device), *map(self._take, maxima)])
            world.max_(packed)
            faulted, *combined.flags = map(bool, packed[: len(raised)].tolist())
            if faulted:
                client, reason = min(fault for fault in world.gather(self.fault) if fault)
                raise DivergedError(
                    f"diverged in round {round}: client {client}'s {reason}. Lower client.lr or "
                    "the method's coefficients, set client.clip_norm, or scale the data"
                )
            combined.values.update(self._unpack(maxima, packed[len(raised) :]))
            # Small sums travel in one buffer. Packing a large one would cost more than a call.
            small = [name for name in sums if self._known[name].size < 16 * _BLOCK]
            for group in filter(None, [small, *([name] for name in sums if name not in small)]):
                packed = torch.cat([*map(self._take, group)]) if group[1:] else self._take(group[0])
                world.sum_(packed)
                combined.values.update(self._unpack(group, packed))
        return combined

    def _total(self, name: str, value: Value, kind: str) -> Tensor:
        shapes = tuple((key, tuple(t.shape[1:])) for key, t in _tensors(value).items())
        slot = Slot(kind, shapes, isinstance(value, Vector))
        if self._slots.setdefault(name, slot) != slot:
            raise ValueError(f"{name!r} was sent in two different forms in one round")
        if name not in self._totals:
            self._totals[name] = self._blank(slot)
        return self._totals[name]

    def _blank(self, slot: Slot) -> Tensor:
        if slot.kind == "max":
            return torch.full([slot.size], -math.inf, dtype=torch.float64, device=self._device)
        words = slot.size * (2 if slot.kind == "wide" else 1)
        return torch.zeros(words, dtype=torch.int64, device=self._device)

    def _take(self, name: str) -> Tensor:
        return self._totals.pop(name) if name in self._totals else self._blank(self._known[name])

    def _unpack(self, names: list[str], packed: Tensor) -> dict[str, Value]:
        """Plain sums come back in the weights' type; maxima and wide sums in float64."""
        values: dict[str, Value] = {}
        for name in names:
            slot = self._known[name]
            flat, packed = packed[: slot.size], packed[slot.size :]
            if slot.kind == "sum":
                flat = flat.to(self._dtype).div_(_ONE)
            elif slot.kind == "wide":
                flat, packed = flat.double() / _ONE + packed[: slot.size], packed[slot.size :]
            pieces = flat.split([math.prod(shape) for _, shape in slot.shapes])
            parts = {
                k: from_rows(p[None], shape)
                for (k, shape), p in zip(slot.shapes, pieces, strict=True)
            }
            values[name] = Vector(parts) if slot.is_vector else parts[""][0]
        return values


def require_finite(name: str, value: Value, clients: np.ndarray) -> None:
    if not all(tensor.isfinite().all() for tensor in _tensors(value).values()):
        raise _blame(name, value, clients)


def _tensors(value: Value) -> dict[str, Tensor]:
    return dict(value) if isinstance(value, Vector) else {"": value}


def _joined(pieces: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """In client order. A client with several values, one for each step, has their mean."""
    clients, values = (np.concatenate(column) for column in zip(*pieces, strict=True))
    distinct, places, counts = np.unique(clients, return_inverse=True, return_counts=True)
    return distinct, np.bincount(places, values) / counts


def _blame(name: str, value: Value, clients: np.ndarray) -> NotRepresentable:
    rows = [as_rows(tensor).double().abs().amax(1) for tensor in _tensors(value).values()]
    own = [row for row in rows if len(row) == len(clients)] or [rows[0].expand(len(clients))]
    peaks = torch.stack(own).nan_to_num(math.inf, math.inf).amax(0)
    peak, name = (
        float(torch.cat(rows).nan_to_num(math.inf, math.inf).max()),
        name.removeprefix("sent "),
    )
    reason = "is not finite" if math.isinf(peak) else f"reached {peak:.3g}, too large to be summed"
    return NotRepresentable(int(clients[int(peaks.argmax())]), f"{name} {reason}")
