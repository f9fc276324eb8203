"""How many predictions each client's data holds, such as its tokens. They are its weight."""

from dataclasses import replace

import numpy as np
import torch

from hpcfl.clock import Clock
from hpcfl.data.store import Split
from hpcfl.engine.evaluation import chunk_size, chunks
from hpcfl.engine.feed import Feed
from hpcfl.engine.hardware import Hardware
from hpcfl.errors import InputError
from hpcfl.models.network import Network
from hpcfl.mpi.world import World
from hpcfl.newer import defines
from hpcfl.parts.checks import prediction_counts
from hpcfl.parts.tasks import Task


def count_predictions(
    task: Task, split: Split, network: Network, hardware: Hardware, world: World
) -> np.ndarray:
    """[clients]. Unless the task counts them, a sample is one prediction."""
    if not defines(task, Task, "prediction_counts"):
        return split.sizes
    feed = Feed(split, network.inputs, replace(hardware, device=torch.device("cpu")), Clock())
    each = torch.zeros(len(split), dtype=torch.float64)
    for _, rows in chunks(np.arange(len(split)), chunk_size(network))[world.rank :: world.size]:
        counts = prediction_counts(task, feed.samples(rows))
        each[rows] = 1.0 if counts is None else counts.double()
    split.release()
    world.sum_(each)  # Exact: every other rank has a zero there.
    if not each.any():
        raise InputError(
            f"task: {type(task).__name__} has nothing to predict in the training data; "
            "a text needs two tokens, and a mask a pixel that is not ignored"
        )
    owners = np.repeat(np.arange(len(split.sizes)), split.sizes)
    return np.bincount(owners, each.numpy(), len(split.sizes))
