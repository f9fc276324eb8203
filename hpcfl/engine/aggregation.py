"""Apply a rule that needs every update, with the coordinates split over the ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hpcfl.engine.rounds import Round
from hpcfl.keys import key
from hpcfl.models.seeding import seeded
from hpcfl.mpi.world import World
from hpcfl.parts.aggregators import Aggregator
from hpcfl.parts.checks import expect
from hpcfl.parts.vector import Vector

_BLOCK = 4096
"""A rule always sees the same blocks of coordinates, so the ranks cannot change its low bits."""


def aggregate(
    aggregator: Aggregator,
    updates: list[Tensor],
    placement: Sequence[np.ndarray],
    round: Round,
    like: Vector,
    seed: int,
    world: World,
) -> Vector:
    """updates: this rank's, each [clients, size] on the host. placement[r]: rank r's clients."""
    size, example = like.size, next(iter(like.values()))
    block = _BLOCK if aggregator.coordinatewise else size
    blocks = -(-size // block)
    edges = np.minimum(-(-np.arange(world.size + 1) * blocks // world.size) * block, size)
    own = torch.cat([torch.empty(0, size, dtype=example.dtype), *updates]).numpy()
    updates.clear()
    incoming = world.exchange(np.split(own, edges[1:-1], axis=1))
    del own

    start, end = edges[world.rank : world.rank + 2]
    rows = [part.reshape(len(c), end - start) for part, c in zip(incoming, placement, strict=True)]
    order = np.argsort(np.concatenate(placement))
    weights = torch.from_numpy(round.cohort_weights).to(example.dtype)
    result = torch.zeros(size, dtype=torch.float64)
    for first in range(0, end - start, block):
        values = np.concatenate([part[:, first : first + block] for part in rows])[order]
        width, meaning = values.shape[1], "one value for each coordinate, a tensor"
        with seeded(key(seed, "aggregator", round.number, start + first)):
            combined = aggregator.combine(torch.from_numpy(values).clone(), weights.clone())
        result[start + first :][:width] = expect(combined, (width,), aggregator, "combine", meaning)
    world.sum_(result)  # Exact: every other rank has a zero there.
    return like.like(result.to(example)[None])
