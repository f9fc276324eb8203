"""Constants in the place of random draws, so that a stack can be compared with its module."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hpcfl.stacking.tracing import name_of

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_DROPOUT_AT = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
"""The place of the argument `dropout_p`."""
DRAWS = (
    *("rand", "randn", "rand_like", "randn_like"),
    *("bernoulli", "bernoulli_", "normal_", "uniform_"),
)
"""These draw for each value alike, so padding leaves their distribution as it is."""


class FixedDraws(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if function in _DROPOUTS:
            return _scaled(*args, **kwargs)
        if (place := _DROPOUT_AT.get(function)) and len(args) > place:
            args = (*args[:place], 0.0, *args[place + 1 :])
        elif place:
            kwargs = {**kwargs, "dropout_p": 0.0}
        elif name in DRAWS and "generator" not in kwargs:
            if name.endswith("_"):
                return args[0].fill_(0.75)
            if name == "bernoulli":
                return torch.ones_like(args[0])
            ones = torch.ones_like if name.endswith("like") else torch.ones
            return 0.75 * ones(*args, **kwargs)
        return function(*args, **kwargs)


def _scaled(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    if not training:
        return input
    return input.mul_(1 + p) if inplace else input * (1 + p)
