"""The server's side of a round, as a method sees it. `parts.views` documents it."""

from collections.abc import Mapping
from types import SimpleNamespace

from torch import Tensor

from hpcfl.engine.hardware import Hardware
from hpcfl.engine.named_tensors import settle
from hpcfl.errors import HpcflError
from hpcfl.parts.vector import Vector
from hpcfl.parts.views import Value

_TAKEN = ("round", "seconds", "clients", "bytes_up", "bytes_down")


class Server:
    def __init__(self, round: int, shared: SimpleNamespace, warnings: list[str]) -> None:
        self.round, self.shared, self._warnings = round, shared, warnings
        self.combined = SimpleNamespace()
        self.update = Vector({})
        self.metrics: dict[str, float] = {}

    def receive(self, values: Mapping[str, Value], hardware: Hardware) -> None:
        sent = {k.removeprefix("sent "): v for k, v in values.items() if k.startswith("sent ")}
        vars(self.combined).update(settle(sent, hardware))

    def log(self, name: str, value: Tensor | float) -> None:
        if name in _TAKEN or name in self.metrics:
            raise HpcflError(f"the metric {name!r} is logged already; give yours another name")
        self.metrics[name] = float(value)

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
