"""Means and deviations of data that comes in blocks."""

from collections.abc import Callable, Iterable

import numpy as np

Blocks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]
"""Gives (values [samples, ..., channels], each sample's group), from the start at each call."""
_CONSTANT = 1e-14
"""A deviation below this share of the mean is rounding."""


def moments(blocks: Blocks, groups: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Both are [groups, channels]. The deviation is the population's, and 1 where it would be 0.

    The second pass measures from the first one's mean, so that a large mean costs no precision.
    """
    mean = np.zeros((groups, channels))
    for _ in range(2):
        sums, counts = np.zeros((2, groups, channels)), np.zeros((groups, 1))
        for values, owners in blocks():
            order = np.argsort(owners, kind="stable")
            present, starts, sizes = np.unique(owners[order], return_index=True, return_counts=True)
            offsets = values.reshape(len(values), -1, channels)[order] - mean[owners[order], None]
            for power, terms in enumerate((offsets, offsets**2)):
                sums[power, present] += np.add.reduceat(terms.sum(1), starts)
            counts[present, 0] += sizes * offsets.shape[1]
        shift, square = sums / counts
        mean = mean + shift
    std = np.sqrt((square - shift**2).clip(min=0))
    return mean, np.where(std > _CONSTANT * abs(mean), std, 1)
