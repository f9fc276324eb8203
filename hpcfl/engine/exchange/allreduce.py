"""Combine the ranks' outboxes: one Allreduce(MAX) and one Allreduce(SUM).

The first carries the flags, the maxima (FedGTST's guiding norm among them) and what clients
log; the second averages the models. Neither grows with the ranks or the population.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcfl.clock import Clock
from hpcfl.engine.exchange.outbox import Outbox, Slot
from hpcfl.engine.hardware import Hardware
from hpcfl.errors import DivergedError
from hpcfl.mpi.world import World
from hpcfl.parts.views import Value

_LARGE = 1 << 20
"""A sum of this many values travels alone: packing it would cost more than a further call."""


class Flags(NamedTuple):
    """What a rank wants after this round."""

    stop: bool = False
    save: bool = False


@dataclass
class Received:
    flags: Flags
    """Whether any rank raised each."""
    values: dict[str, Value] = field(default_factory=dict)
    logged: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """Client numbers in order, and a value for each."""

    @property
    def sent(self) -> dict[str, Value]:
        """The algorithm's own values."""
        return {k.removeprefix("sent "): v for k, v in self.values.items() if k.startswith("sent ")}

    @property
    def sent_bytes(self) -> int:
        return int(self.values.get("bytes", 0))  # type: ignore[arg-type]


class Allreduce:
    """Remembers the form of every value so far, so that a rank without clients can join in."""

    def __init__(self, world: World, hardware: Hardware, clock: Clock) -> None:
        self._world, self._hardware, self._clock = world, hardware, clock
        self._known: dict[str, Slot] = {}

    def __call__(self, outbox: Outbox, round: int, flags: Flags) -> Received:
        """Every rank gets the same result, or raises the same error."""
        cohort = outbox.cohort
        outbox.close()
        with self._clock.section("waiting"):
            self._world.wait()
        with self._clock.section("communication"):
            received, sent = self._maxima(outbox, round, cohort, flags)
            sums = [name for name in sent if self._known[name].kind in ("sum", "wide")]
            small = [name for name in sums if self._known[name].size < _LARGE]
            for group in filter(None, [small, *([name] for name in sums if name not in small)]):
                totals = self._totals(outbox, group, len(cohort))
                packed = torch.cat(totals) if group[1:] else totals[0]
                self._world.sum_(packed)
                for name, total in zip(group, packed.split(list(map(len, totals))), strict=True):
                    received.values[name] = self._known[name].value(total, self._hardware.dtype)
        return received

    def _maxima(
        self, outbox: Outbox, round: int, cohort: np.ndarray, flags: Flags
    ) -> tuple[Received, list[str]]:
        """Also returns the names that any rank has a value for."""
        names = sorted(self._known)
        news = {name: slot for name, slot in outbox.slots.items() if self._known.get(name) != slot}
        raised = [outbox.fault is not None, bool(news), *flags, *(n in outbox.slots for n in names)]
        maxima = [name for name in names if self._known[name].kind in ("max", "each")]
        own = self._totals(outbox, maxima, len(cohort))
        agreed, totals = _agree(raised, own, self._world, self._hardware.device)
        faulted, any_news, *raised = agreed

        if faulted:
            client, reason = min(fault for fault in self._world.gather(outbox.fault) if fault)
            raise DivergedError(
                f"diverged in round {round}: client {client}'s {reason}. Lower client.lr or "
                "the method's coefficients, set client.clip_norm, or scale the data"
            )
        if any_news:
            forms = self._world.gather(outbox.slots)
            self._known.update({name: slot for slots in forms for name, slot in slots.items()})
            if odd := [n for slots in forms for n, slot in slots.items() if slot != self._known[n]]:
                raise ValueError(f"{odd[0]!r} was sent in two different forms in one round")
            return self._maxima(outbox, round, cohort, flags)

        received = Received(Flags(*raised[: len(flags)]))
        sent = [name for name, there in zip(names, raised[len(flags) :], strict=True) if there]
        for name, total in zip(maxima, totals, strict=True):
            if name in sent and self._known[name].kind == "max":
                received.values[name] = self._known[name].value(total, self._hardware.dtype)
            elif name in sent:
                values = total.cpu().numpy()
                there = values > -np.inf
                received.logged[name.removeprefix("each ")] = cohort[there], values[there]
        return received, sent

    def _totals(self, outbox: Outbox, names: list[str], cohort: int) -> list[Tensor]:
        return [
            outbox.totals[name]
            if outbox.slots.get(name) == self._known[name]
            else self._known[name].blank(cohort, self._hardware.device)
            for name in names
        ]


def _agree(
    flags: list[bool], maxima: list[Tensor], world: World, device: torch.device
) -> tuple[list[bool], list[Tensor]]:
    """The Allreduce(MAX)."""
    pieces = [torch.tensor(flags, dtype=torch.float64).to(device), *maxima]
    packed = torch.cat(pieces)
    world.max_(packed)
    header, *maxima = packed.split(list(map(len, pieces)))
    return list(map(bool, header.tolist())), maxima
