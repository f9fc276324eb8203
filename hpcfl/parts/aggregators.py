"""How the cohort's updates become one. The robust rules are those of Yin et al. (ICML 2018)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor


@dataclass(frozen=True)
class Aggregator:
    """The weighted mean. Subclass as a frozen dataclass, and give `combine`, for another rule.

    The engine streams the mean as a running sum. Any other rule makes it keep the updates.
    """

    coordinatewise: ClassVar[bool] = False
    """Whether `combine` may get a block of coordinates. If not, one rank holds every update."""

    def combine(self, updates: Tensor, weights: Tensor) -> Tensor:
        """updates: [cohort, coordinates], by client number. weights: [cohort]. -> [coordinates]"""
        return weights @ updates


@dataclass(frozen=True)
class Median(Aggregator):
    """Unweighted. For an even cohort, the mean of the middle two."""

    coordinatewise: ClassVar = True

    def combine(self, updates: Tensor, weights: Tensor) -> Tensor:
        ordered, cohort = _sorted(updates), len(updates)
        return (ordered[(cohort - 1) // 2] + ordered[cohort // 2]) / 2


@dataclass(frozen=True)
class TrimmedMean(Aggregator):
    """Unweighted, without the lowest and the highest `share` of the cohort, rounded down."""

    share: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    coordinatewise: ClassVar = True

    def combine(self, updates: Tensor, weights: Tensor) -> Tensor:
        cut = int(round(self.share * len(updates), 9))
        return _sorted(updates)[cut : len(updates) - cut].contiguous().mean(0)


def _sorted(updates: Tensor) -> Tensor:
    """Along the cohort. numpy sorts rows with vector instructions, many times faster than torch."""
    if not updates.is_cpu or updates.requires_grad or updates.dtype == torch.bfloat16:
        return updates.sort(0).values
    rows = updates.T.clone(memory_format=torch.contiguous_format)
    rows.numpy().sort()
    return rows.T


AGGREGATORS = {"mean": Aggregator, "median": Median, "trimmed": TrimmedMean}
