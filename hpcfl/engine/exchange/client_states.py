"""What clients keep between rounds. Once a client has taken part, its home rank holds that."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hpcfl.clock import Clock
from hpcfl.engine.exchange.disk_rows import DiskRows
from hpcfl.mpi.world import World

_TRAVELLING_BYTES = 1 << 25
"""About the most that a rank fetches or sends home in one call."""


class ClientStates:
    """A client's named tensors are packed into one row of bytes, on the host."""

    def __init__(self, initial: Mapping[str, Tensor], world: World, clock: Clock) -> None:
        """initial: the values that every client starts with, each [1, ...]."""
        self._world, self._clock = world, clock
        self.forms = {name: (tensor.shape[1:], tensor.dtype) for name, tensor in initial.items()}
        self._initial = self._pack(initial)[0] if initial else np.empty(0, np.uint8)
        self.row_bytes = len(self._initial)
        self.rows: MutableMapping[int, np.ndarray] = {}
        """The rows that this rank owns."""
        self._visiting: MutableMapping[int, np.ndarray] = {}

    def __bool__(self) -> bool:
        return bool(self.forms)

    def is_home(self, clients: np.ndarray, rank: int | None = None) -> np.ndarray:
        """Whether each client's state lives on a rank, by default this one."""
        return clients % self._world.size == (self._world.rank if rank is None else rank)

    @contextmanager
    def on_disk(self, folder: Path) -> Iterator[None]:
        """Meanwhile, the rows are in scratch files in the folder. There must be none yet."""
        with (
            closing(DiskRows(folder, self.row_bytes)) as self.rows,
            closing(DiskRows(folder, self.row_bytes)) as self._visiting,
        ):
            yield

    @contextmanager
    def visiting(self, placement: Sequence[np.ndarray], changes: bool = True) -> Iterator[None]:
        """Meanwhile, states are on the ranks that work on them. placement[r]: rank r's clients."""
        if not self or self._world.size == 1:
            yield
            return
        with self._clock.section("communication"):
            for piece in self._pieces(placement):
                self._fetch(piece)
        yield
        with self._clock.section("communication"):
            for piece in self._pieces(placement) if changes else ():
                self._send_home(piece)
        for client in list(self._visiting):
            del self._visiting[client]

    def read(self, clients: np.ndarray, device: torch.device) -> dict[str, Tensor]:
        """The states of clients that are here, each [clients, ...]."""
        if not self:
            return {}
        rows, values, start = [self._row(client) for client in clients.tolist()], {}, 0
        for name, (shape, dtype) in self.forms.items():
            end = start + shape.numel() * dtype.itemsize
            raw = torch.from_numpy(np.stack([row[start:end] for row in rows]))
            values[name], start = raw.view(dtype).view(len(rows), *shape).to(device), end
        return values

    def write(self, clients: np.ndarray, values: Mapping[str, Tensor]) -> None:
        for client, row in zip(clients.tolist(), self._pack(values), strict=True):
            (self._visiting if client in self._visiting else self.rows)[client] = row.copy()

    def _pieces(self, placement: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Parts of the placement, so that few rows are on their way at once."""
        step = max(1, _TRAVELLING_BYTES // self.row_bytes)
        for start in range(0, max(map(len, placement)), step):
            yield [clients[start : start + step] for clients in placement]

    def _fetch(self, placement: Sequence[np.ndarray]) -> None:
        rank = self._world.rank
        sent = [
            self._owned(clients, rank) if r != rank else [] for r, clients in enumerate(placement)
        ]
        incoming = self._exchange([[self._row(client) for client in clients] for clients in sent])
        for owner, rows in enumerate(incoming):
            if owner != rank:
                self._visiting.update(zip(self._owned(placement[rank], owner), rows, strict=True))

    def _send_home(self, placement: Sequence[np.ndarray]) -> None:
        rank, size = self._world.rank, self._world.size
        sent = [self._owned(placement[rank], r) if r != rank else [] for r in range(size)]
        incoming = self._exchange([[self._visiting.pop(k) for k in clients] for clients in sent])
        for host, rows in enumerate(incoming):
            if host != rank:
                for client, row in zip(self._owned(placement[host], rank), rows, strict=True):
                    self.rows[client] = row.copy()

    def _row(self, client: int) -> np.ndarray:
        rows = self._visiting if client in self._visiting else self.rows
        return rows.get(client, self._initial)

    def _owned(self, clients: np.ndarray, rank: int) -> list[int]:
        return clients[self.is_home(clients, rank)].tolist()

    def _exchange(self, outgoing: list[list[np.ndarray]]) -> list[np.ndarray]:
        packed = [np.concatenate(rows or [self._initial[:0]]) for rows in outgoing]
        return [part.reshape(-1, len(self._initial)) for part in self._world.exchange(packed)]

    def _pack(self, values: Mapping[str, Tensor]) -> np.ndarray:
        columns = []
        for name, (_, dtype) in self.forms.items():
            tensor = values[name].detach().to("cpu", dtype)
            columns.append(tensor.flatten().contiguous().view(torch.uint8).view(len(tensor), -1))
        return torch.cat(columns, dim=1).numpy()
