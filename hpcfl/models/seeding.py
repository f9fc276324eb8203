"""Run code that draws from the global generators under a key, and leave no trace on them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(key: int, device: torch.device | None = None) -> Iterator[None]:
    """Like `torch.random.fork_rng` with a seed, but quicker, and for Python and numpy too."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # torch's CPU generator and numpy's use 32 bits of a seed.
    for generator in generators:
        generator.manual_seed(key)
    random.seed(key)
    np.random.seed(key >> 31)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
