"""What every stack of a run, and of a round, has in common."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from hpcfl.engine.feed import Feed
from hpcfl.engine.hardware import Hardware
from hpcfl.engine.options import ClientOptions
from hpcfl.models.network import Network
from hpcfl.parts import Parts
from hpcfl.parts.criteria import LossOptions
from hpcfl.parts.vector import Vector
from hpcfl.stacking.call import Runner


@dataclass(frozen=True)
class Workshop:
    """The fixed things that clients train with."""

    seed: int
    client: ClientOptions
    loss: LossOptions
    parts: Parts
    network: Network
    runner: Runner
    feed: Feed
    hardware: Hardware
    population_weights: np.ndarray
    """Each client's weight, normalised over all clients."""


@dataclass(frozen=True)
class Round:
    number: int
    cohort: np.ndarray
    """Client numbers, in order."""
    cohort_weights: np.ndarray
    """Their weights, normalised over the cohort."""
    weights: Vector
    buffers: Vector
    shared: SimpleNamespace

    def weights_of(self, clients: np.ndarray) -> np.ndarray:
        return self.cohort_weights[np.searchsorted(self.cohort, clients)]
