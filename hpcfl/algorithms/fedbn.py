"""FedBN (Li et al., ICLR 2021): each client keeps its BatchNorm layers."""

from collections.abc import Iterable
from dataclasses import dataclass

from hpcfl import Algorithm, InputError, Setup


@dataclass(frozen=True)
class FedBN(Algorithm):
    def check(self, setup: Setup) -> None:
        if not setup.batch_norm:
            raise InputError('without BatchNorm layers it is FedAvg; set model.norm = "batch"')

    def personal(self, setup: Setup) -> Iterable[str]:
        return setup.batch_norm
