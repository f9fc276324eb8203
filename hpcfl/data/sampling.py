"""Seeded choices of samples: held-out splits, long tails and wrong labels."""

import numpy as np


def ranks(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each sample's place in a shuffle of its group. Groups are numbered from 0."""
    shuffle = rng.permutation(len(groups))
    order = shuffle[np.argsort(groups[shuffle], kind="stable")]
    sizes = np.bincount(groups)
    places = np.empty(len(groups), np.int64)
    places[order] = np.arange(len(groups)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return places


def hold_out(
    strata: np.ndarray, kept: list[np.ndarray], count: int, rng: np.random.Generator
) -> np.ndarray:
    """A mask of `count` samples, spread evenly over the strata, or as many as can be spared.

    Every stratum, and every value of each array in `kept`, keeps at least one sample.
    """
    turn = (ranks(strata, rng) + rng.random(len(strata))) / np.bincount(strata)[strata]
    order = np.argsort(turn, kind="stable")
    spare = np.ones(len(order), bool)
    for groups in (strata, *kept):
        spare[order[::-1][np.unique(groups[order[::-1]], return_index=True)[1]]] = False
    held = np.zeros(len(order), bool)
    held[order[spare[order]][:count]] = True
    return held


def long_tail(y: np.ndarray, ratio: float, rng: np.random.Generator) -> np.ndarray:
    """A mask that leaves class c of C at most `largest * ratio ** (-c / (C - 1))` samples.

    The exponential profile of Cui et al., CVPR 2019.
    """
    sizes = np.bincount(y)
    most = sizes.max() * ratio ** -np.linspace(0, 1, len(sizes))
    return ranks(y, rng) < np.maximum(1, np.floor(most + 1e-9))[y]


def add_noise(y: np.ndarray, classes: int, share: float, rng: np.random.Generator) -> np.ndarray:
    """Exactly that share of the labels moves to one of the other classes, all equally likely."""
    noisy, rows = y.copy(), rng.permutation(len(y))[: round(share * len(y))]
    noisy[rows] = (y[rows] + rng.integers(1, classes, len(rows))) % classes
    return noisy
