"""Random samples to try a module on."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hpcfl.data.inputs import LENGTH, Inputs

_SHORT = 12
"""The tokens in the longest text of a trial, so that a large model is cheap to try."""


def random_samples(
    inputs: Inputs, names: Iterable[str], count: int, dtype: torch.dtype, width: int | None = None
) -> dict[str, Tensor]:
    """On the host: `x`, the named arrays, and for text the lengths.

    Texts are `width` wide, by default short if the model takes such. The first is the longest.
    """
    shape = (count, *inputs.shape)
    if inputs.padding is not None:
        width = width or (min(shape[1], _SHORT) if inputs.trims else shape[1])
        lengths = width - torch.arange(count) % max(1, width // 2)
        x = torch.randint((inputs.vocabulary or 3) - 1, (count, width))
        x += x >= inputs.padding
        x[torch.arange(width) >= lengths[:, None]] = inputs.padding
        arrays = {"x": x, LENGTH: lengths}
    elif inputs.tokens:
        arrays = {"x": torch.randint(2, shape)}
    else:
        arrays = {"x": torch.randn(shape, dtype=dtype)}
    return arrays | {k: _further(inputs, k, count, dtype) for k in names if k not in arrays}


def _further(inputs: Inputs, name: str, count: int, dtype: torch.dtype) -> Tensor:
    sides, kind = inputs.arrays[name]
    shape = (count, *sides)
    if "mask" in name:  # Whichever value hides a position, every sample keeps some.
        values = (torch.arange(shape[-1]) % 2 == 0).expand(shape).clone()
    elif kind.startswith("float"):
        values = torch.randn(shape, dtype=dtype)
    else:  # A length of 0 is no sample.
        values = torch.randint(2, shape) + ("len" in name)
    return values.to(
        dtype if kind.startswith("float") else torch.bool if kind == "bool" else torch.long
    )
