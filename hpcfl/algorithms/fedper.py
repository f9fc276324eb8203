"""FedPer (Arivazhagan et al. 2019): each client keeps its head."""

from collections.abc import Iterable
from dataclasses import dataclass

from hpcfl import Algorithm, InputError, Setup


@dataclass(frozen=True)
class FedPer(Algorithm):
    def check(self, setup: Setup) -> None:
        if not setup.head:
            raise InputError("it needs a head that trains; end the model with a Linear layer")

    def personal(self, setup: Setup) -> Iterable[str]:
        return setup.head
