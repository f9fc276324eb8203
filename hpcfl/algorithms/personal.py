"""Methods in which part of the model stays with each client and is never averaged."""

from collections.abc import Iterable
from dataclasses import dataclass

from hpcfl.algorithms.base import Algorithm
from hpcfl.algorithms.views import Setup
from hpcfl.errors import InputError


@dataclass(frozen=True)
class FedPer(Algorithm):
    """Each client keeps its head (Arivazhagan et al. 2019)."""

    def check(self, setup: Setup) -> None:
        if not setup.head:
            raise InputError("it needs a head that trains; end the model with a Linear layer")

    def personal(self, setup: Setup) -> Iterable[str]:
        return setup.head


@dataclass(frozen=True)
class FedBN(Algorithm):
    """Each client keeps its BatchNorm layers (Li et al., ICLR 2021)."""

    def check(self, setup: Setup) -> None:
        if not setup.batch_norm:
            raise InputError('without BatchNorm layers it is FedAvg; set model.norm = "batch"')

    def personal(self, setup: Setup) -> Iterable[str]:
        return setup.batch_norm


@dataclass(frozen=True)
class Alone(Algorithm):
    """Each client keeps everything: the baseline without federation."""

    def personal(self, setup: Setup) -> Iterable[str]:
        return setup.names
