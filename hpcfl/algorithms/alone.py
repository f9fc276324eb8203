"""The baseline without federation: each client keeps everything."""

from collections.abc import Iterable
from dataclasses import dataclass

from hpcfl.parts.algorithm import Algorithm
from hpcfl.parts.views import Setup


@dataclass(frozen=True)
class Alone(Algorithm):
    def personal(self, setup: Setup) -> Iterable[str]:
        return setup.names
