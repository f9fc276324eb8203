"""The baseline without federation: each client keeps everything."""

from collections.abc import Iterable
from dataclasses import dataclass

from hpcfl import Algorithm, Setup


@dataclass(frozen=True)
class Alone(Algorithm):
    def personal(self, setup: Setup) -> Iterable[str]:
        return setup.names
