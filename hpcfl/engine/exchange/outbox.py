"""One rank's running totals of what its clients send.

Sums are kept as int64 with 40 fractional bits, where the order of addition cannot matter.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpcfl.errors import HpcflError
from hpcfl.parts.vector import Vector, as_rows, from_rows
from hpcfl.parts.views import Value

_ONE = 2.0**40
_LIMIT = 2.0**62
_BLOCK = 1 << 16
"""Coordinates converted at a time on a CPU, so that the temporaries stay in its cache."""


@dataclass(frozen=True)
class Slot:
    """The form of one named value. A rank without clients learns it from the others."""

    kind: str
    """`sum`; `wide`, a sum with a second word for the whole part; `max`; or `each`, a client's."""
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    is_vector: bool

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def words(self, cohort: int) -> int:
        return {"wide": 2 * self.size, "each": cohort}.get(self.kind, self.size)

    def blank(self, cohort: int, device: torch.device) -> Tensor:
        if self.kind in ("sum", "wide"):
            return torch.zeros(self.words(cohort), dtype=torch.int64, device=device)
        return torch.full([self.words(cohort)], -math.inf, dtype=torch.float64, device=device)

    def value(self, total: Tensor, dtype: torch.dtype) -> Value:
        """A plain sum comes back in `dtype`; a maximum and a wide sum in float64."""
        if self.kind == "sum":
            total = total.to(dtype).div_(_ONE)
        elif self.kind == "wide":
            total = total[: self.size].double() / _ONE + total[self.size :]
        pieces = total.split([math.prod(shape) for _, shape in self.shapes])
        parts = {k: from_rows(p[None], s) for (k, s), p in zip(self.shapes, pieces, strict=True)}
        return Vector(parts) if self.is_vector else parts[""][0]


_BYTES = Slot("wide", (("", ()),), False)


class NotRepresentable(Exception):
    """A value that one client produced. The arguments are the client and the reason."""


class Outbox:
    """One rank's running totals for one pass over the cohort."""

    def __init__(self, cohort: np.ndarray, weights: np.ndarray, device: torch.device) -> None:
        self.cohort, self._weights, self._device = cohort, weights, device
        self._ways: dict[str, str] = {}
        self.slots: dict[str, Slot] = {}
        self.totals: dict[str, Tensor] = {}
        self._scalars: dict[str, list[tuple[np.ndarray, Tensor]]] = defaultdict(list)
        self.fault: tuple[int, str] | None = None

    def send(self, how: str, name: str, value: Value, clients: np.ndarray) -> None:
        """A method's own value. `how` is `mean`, `total` or `maximum`."""
        if self._ways.setdefault(name, how) != how:
            raise HpcflError(
                f"{name!r} is sent with both stack.{self._ways[name]} and stack.{how}; "
                "give each value its own name"
            )
        self.count_bytes(sum(t.numel() * t.element_size() for t in _tensors(value).values()))
        options = {} if how == "maximum" else {"wide": not isinstance(value, Vector)}
        getattr(self, how)(f"sent {name}", value, clients, **options)

    def mean(self, name: str, value: Value, clients: np.ndarray, wide: bool) -> None:
        weights = self._weights[np.searchsorted(self.cohort, clients)]
        on_device = torch.from_numpy(weights).to(self._device)
        self._add(name, value, on_device, clients, float(weights.sum()), wide)

    def total(
        self, name: str, value: Value, clients: np.ndarray, wide: bool, factor: float = 1.0
    ) -> None:
        dtype = torch.float32 if factor == 1 else next(iter(_tensors(value).values())).dtype
        weights = torch.ones(len(clients), dtype=dtype, device=self._device) / round(1 / factor)
        self._add(name, value, weights, clients, len(clients) / len(self.cohort), wide)

    @torch.no_grad()
    def _add(
        self, name: str, value: Value, weights: Tensor, clients: np.ndarray, room: float, wide: bool
    ) -> None:
        """Add the clients' weighted sum. `room` is their share of the range: all shares make 1.

        A part of a vector with one row for several clients is their weighted sum already.
        """
        total = self._total(name, value, "wide" if wide else "sum")
        size, start, peaks = self.slots[name].size, 0, []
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

    def log(self, name: str, values: Tensor, clients: np.ndarray) -> None:
        self._scalars[name].append((clients, values.detach().to(torch.float64, copy=True)))

    def count_bytes(self, count: int) -> None:
        self.totals.setdefault("bytes", _BYTES.blank(0, self._device))[1] += count
        self.slots["bytes"] = _BYTES

    def close(self) -> None:
        """Give each recorded scalar a place for every client of the cohort, to travel as a maximum.

        A client with several values, one for each step, has their mean.
        """
        cohort = self.cohort
        for name, pieces in self._scalars.items():
            clients = np.concatenate([clients for clients, _ in pieces])
            values = torch.cat([values for _, values in pieces]).cpu().numpy()
            places = np.searchsorted(cohort, clients)
            counts, sums = (np.bincount(places, v, len(cohort)) for v in (None, values))
            means = np.where(np.isfinite(sums), sums / counts.clip(min=1), np.inf)
            self.slots[f"each {name}"] = Slot("each", (), False)
            spread = torch.from_numpy(np.where(counts > 0, means, -np.inf))
            self.totals[f"each {name}"] = spread.to(self._device)

    def _total(self, name: str, value: Value, kind: str) -> Tensor:
        shapes = tuple((key, tuple(t.shape[1:])) for key, t in _tensors(value).items())
        slot = Slot(kind, shapes, isinstance(value, Vector))
        if self.slots.setdefault(name, slot) != slot:
            raise ValueError(f"{name!r} was sent in two different forms in one round")
        if name not in self.totals:
            self.totals[name] = slot.blank(0, self._device)
        return self.totals[name]


def require_finite(name: str, value: Value, clients: np.ndarray) -> None:
    if not all(tensor.isfinite().all() for tensor in _tensors(value).values()):
        raise _blame(name, value, clients)


def _tensors(value: Value) -> dict[str, Tensor]:
    return dict(value) if isinstance(value, Vector) else {"": value}


def _blame(name: str, value: Value, clients: np.ndarray) -> NotRepresentable:
    rows = [as_rows(tensor).double().abs().amax(1) for tensor in _tensors(value).values()]
    own = [row for row in rows if len(row) == len(clients)] or [rows[0].expand(len(clients))]
    peaks = torch.stack(own).nan_to_num(math.inf, math.inf).amax(0)
    peak = float(torch.cat(rows).nan_to_num(math.inf, math.inf).max())
    reason = "is not finite" if math.isinf(peak) else f"reached {peak:.3g}, too large to be summed"
    return NotRepresentable(
        int(clients[int(peaks.argmax())]), f"{name.removeprefix('sent ')} {reason}"
    )
