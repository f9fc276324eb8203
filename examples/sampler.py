"""A sampler with state: the clients that have waited longest take part.

hpcfl run source.dataset=digits server.participation=0.3 rounds=20 --out runs/turns \
    server.sampler.name=examples/sampler.py:LongestWait
"""

from dataclasses import dataclass

import numpy as np

import hpcfl


@dataclass(frozen=True)
class LongestWait(hpcfl.Sampler):
    def choose(self, population, count):
        clients = len(population.sizes)
        last_round = population.state.setdefault("last_round", np.zeros(clients, int))
        chosen = np.lexsort([population.rng.random(clients), last_round])[:count]
        last_round[chosen] = population.round
        return chosen
