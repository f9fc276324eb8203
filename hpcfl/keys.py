"""Random draws keyed by (seed, purpose, round, client), so that no draw depends on another."""

import hashlib

import numpy as np


def key(seed: int, purpose: str, *place: int) -> int:
    """A 63-bit number that follows from its arguments alone."""
    text = "/".join([str(seed), purpose, *map(str, place)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def generator(seed: int, purpose: str, *place: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key(seed, purpose, *place)))
