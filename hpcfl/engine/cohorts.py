"""Draw a round's cohort, cut it into stacks, and give those to the ranks."""

import heapq
from collections.abc import Mapping

import numpy as np

from hpcfl.engine.feed import batch_sizes, step_counts
from hpcfl.engine.options import ClientOptions, ServerOptions
from hpcfl.errors import HpcflError
from hpcfl.keys import generator
from hpcfl.parts.samplers import Population, Sampler


class Cohorts:
    """Every rank draws the same cohort, from the seed, the round and what was gathered before."""

    def __init__(
        self, sampler: Sampler, sizes: np.ndarray, options: ServerOptions, seed: int
    ) -> None:
        sampler.check(len(sizes), options.cohort_size(len(sizes)))
        self._sampler, self._sizes, self._options, self._seed = sampler, sizes, options, seed
        self.last = {name: np.full(len(sizes), np.nan) for name in sampler.remembers}
        self._unseen = list(sampler.remembers)
        self.state: dict[str, np.ndarray] = {}

    def draw(self, round: int) -> np.ndarray:
        """The clients that take part, in order."""
        clients, rng = len(self._sizes), generator(self._seed, "cohort", round)
        population = Population(round, self._sizes, rng, self.last, self.state)
        chosen = np.asarray(self._sampler.choose(population, self._options.cohort_size(clients)))
        cohort = np.unique(chosen)
        valid = not chosen.size or (
            chosen.dtype.kind in "iu" and 0 <= cohort[0] <= cohort[-1] < clients
        )
        if not valid or cohort.shape != chosen.shape:
            raise HpcflError(
                f"{type(self._sampler).__name__}.choose must give a flat array of distinct whole "
                f"numbers from 0 to {clients - 1}, but gave {np.array2string(chosen, threshold=12)}"
            )
        if self._options.dropout:
            luck = generator(self._seed, "dropout", round).random(len(cohort))
            cohort = cohort[luck >= self._options.dropout]
        return cohort.astype(np.int64)

    def remember(self, scalars: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
        for name in self.last.keys() & scalars.keys():
            clients, values = scalars[name]
            self.last[name][clients] = values

    def never_logged(self) -> list[str]:
        """The names that the sampler remembers and that no client has given a value yet."""
        self._unseen = [name for name in self._unseen if np.isnan(self.last[name]).all()]
        return self._unseen


def place(
    cohort: np.ndarray, sizes: np.ndarray, options: ClientOptions, stack_size: int, ranks: int
) -> list[list[np.ndarray]]:
    """Each rank's stacks. Who shares a stack depends on the cohort and `stack_size` alone."""
    ordered = cohort[np.argsort(-sizes[cohort], kind="stable")]
    own = sizes[ordered]
    starts = np.arange(0, len(ordered), stack_size)
    costs = np.add.reduceat(step_counts(own, options) * batch_sizes(own, options), starts)
    placed: list[list[np.ndarray]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in np.argsort(-costs, kind="stable").tolist():
        load, rank = loads[0]
        placed[rank].append(ordered[starts[index] : starts[index] + stack_size])
        heapq.heapreplace(loads, (load + int(costs[index]), rank))
    return placed
