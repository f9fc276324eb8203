"""One call of the model on a stack."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor


@dataclass
class Call:
    """Everything but the input. Tensors have a leading client axis."""

    tensors: Mapping[str, Tensor]
    """The trainable parameters and the buffers. Frozen parameters stay in the module."""
    mask: Tensor | None = None
    """[clients, samples]: which samples are not padding."""
    training: bool = True
    """If not, the call only measures: no dropout, but still batch statistics."""
    updates_buffers: bool = True
    low_precision: torch.dtype | None = None
    """The type that convolutions and matrix products are computed in, if not the weights'."""
    deferred: dict[str, tuple[Tensor, Tensor]] | None = None
    """If given, Linear layers leave their input and output here, in place of a weight gradient."""
    features: list[Tensor] | None = field(default=None)
    """If given, it gets the head's input."""


class Runner(Protocol):
    obstacle: str | None
    """Why the module cannot be stacked, or None if it can."""

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        """[clients, samples, ...] -> [clients, samples, ...]"""
