"""How a module is called: the arguments that it takes, and where its result has the output."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hpcfl.data.inputs import LENGTH, Inputs

_OF_LENGTHS = ("attention_mask", "padding_mask", "lengths", LENGTH)


@dataclass(frozen=True)
class Calling:
    names: tuple[str, ...] = ()
    """The arguments after the first that forward is given, by name."""
    path: tuple[int | str, ...] = ()
    """The keys that lead from forward's result to the output."""

    @classmethod
    def of(cls, module: nn.Module, inputs: Inputs) -> "Calling":
        further = list(inspect.signature(module.forward).parameters)[1:]
        return cls(tuple(name for name in further if inputs.ragged and name in _OF_LENGTHS))

    @property
    def arrays(self) -> tuple[str, ...]:
        """The store's arrays, other than `x`, that the arguments are made from."""
        return tuple(dict.fromkeys(LENGTH if name in _OF_LENGTHS else name for name in self.names))

    def call(self, module: nn.Module, samples: Mapping[str, Tensor]) -> Any:
        """forward's whole result. This runs under vmap too, so it reads no value."""
        return module(samples["x"], **{name: _argument(name, samples) for name in self.names})

    def member(self, result: Any) -> Any:
        """It only indexes, so it also serves for the nodes of a trace."""
        for step in self.path:
            result = result[step]
        return result

    def finish(self, output: Tensor) -> Tensor:
        """From that member, [samples, ...], to what the task sees."""
        return output


def _argument(name: str, samples: Mapping[str, Tensor]) -> Tensor:
    if name not in _OF_LENGTHS:
        return samples[name]
    x, lengths = samples["x"], samples[LENGTH]
    if name in ("lengths", LENGTH):
        return lengths
    real = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    return real.long() if name == "attention_mask" else ~real
