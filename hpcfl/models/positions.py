"""Trials of a model of token sequences: the widths that it takes, padding, and looking ahead."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from hpcfl.errors import attempt
from hpcfl.models.seeding import seeded

if TYPE_CHECKING:
    from hpcfl.models.network import Network

_TOLERANCE = 1e-4
"""Of the largest value. Sums in another order differ by far less."""


def takes_any_width(network: Network) -> bool:
    """Whether a batch may be cut to its longest text, however short that is."""
    inputs = network.inputs
    with attempt():
        tried = [width for width in (1, 2, 5) if width < inputs.shape[0]]
        shapes = [network(network.examples(3, width)).shape[1:] for width in tried]
        usual = network.examples(3)
        expected, longest = network(usual).shape[1:], usual["x"].shape[1]
        # An output for each position has one axis that follows the width.
        return all(
            len(shape) == len(expected)
            and all(
                a == b or (a, b) == (width, longest) for a, b in zip(shape, expected, strict=True)
            )
            for width, shape in zip(tried, shapes, strict=True)
        )
    return False


def depends_on_padding(network: Network) -> bool:
    """Whether the result for a text changes with the amount of padding after it."""
    inputs = network.inputs
    if not inputs.trims or inputs.shape[0] < 2:
        return False  # Every batch has the same width.
    wide = network.examples(1)["x"].shape[1]
    narrow = network.examples(2, wide // 2)
    padded = narrow | {"x": F.pad(narrow["x"], (0, wide - wide // 2), value=inputs.padding)}
    first, second = _result(network, narrow), _result(network, padded)
    if first.shape == second.shape:
        return _differ(first, second)
    # The first text fills the narrow batch, so each of these positions counts.
    return _differ(first[0], second[0][tuple(slice(side) for side in first.shape[1:])])


def looks_ahead(network: Network) -> bool:
    """Whether the output at a position changes with the tokens after it."""
    samples, padding = network.examples(2), network.inputs.padding
    x, before = samples["x"], _result(network, samples)
    tokens = [token for token in range(min(3, network.outputs)) if token != padding]
    other = torch.where(x == tokens[0], tokens[-1], tokens[0])
    width = x.shape[1]
    for cut in {1, width // 2, width - 2, width - 1} & set(range(1, width)):
        changed = x.clone()
        changed[0, cut:] = other[0, cut:]
        after = _result(network, samples | {"x": changed})
        if _differ(before[0, :cut], after[0, :cut]):
            return True
    return False


def _result(network: Network, samples: Mapping[str, Tensor]) -> Tensor:
    """The output; or the features, if the head starts at zero and so hides them."""
    samples = {name: array.clone() for name, array in samples.items()}
    with seeded(0):  # Some modules draw in eval mode too.
        if network.head_name is not None and not network.head.weight.any():
            with attempt():
                return network.features(samples).clone()
        return network(samples).clone()


def _differ(first: Tensor, second: Tensor) -> bool:
    first, second = (values.nan_to_num(0, 0, 0) for values in (first, second))
    return bool((first - second).abs().max() > _TOLERANCE * first.abs().max())
