"""The base class of each replaceable part, and the small built-in parts. No MPI is in here."""

from dataclasses import dataclass

from hpcfl.parts.aggregators import Aggregator
from hpcfl.parts.algorithm import Algorithm
from hpcfl.parts.samplers import Sampler
from hpcfl.parts.tasks import Task
from hpcfl.parts.transforms import Transform


@dataclass(frozen=True)
class Parts:
    algorithm: Algorithm
    task: Task
    sampler: Sampler
    transforms: tuple[Transform, ...]
    aggregator: Aggregator
