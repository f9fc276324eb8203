"""Step out of vmap for one operation, to work on the whole stack's tensors.

An `autograd.Function` with a rule for vmap is the public way. It comes to these same calls, but
spends as long in Python as a small layer takes to run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

from hpcfl.stacking.operations import NotStackable

_transforms: Any = torch._C._functorch


class Unmap:
    """For one call of vmap. `marker` is any tensor that it maps over."""

    def __init__(self, marker: Tensor, clients: int) -> None:
        self.clients, self.device = clients, marker.device
        self._level = _transforms.maybe_get_level(marker)

    def __call__(self, function: Callable[..., Any], *tensors: Tensor | None) -> Any:
        """`function` takes tensors with a client axis, and gives one, several or None.

        That axis has length 1 in an argument that all clients share. Autograd follows `function`.
        """
        if _transforms.maybe_current_level() != self._level:
            raise NotStackable("forward calls a layer inside a transform of torch.func")
        with temporarily_pop_interpreter_stack():
            result = function(*(None if t is None else self._stacked(t) for t in tensors))
        if isinstance(result, tuple | list):
            return tuple(map(self._mapped, result))
        return None if result is None else self._mapped(result)

    def each(self, tensor: Tensor) -> Tensor:
        """Inside `function`: a row for each client, also where they share one."""
        return tensor.expand(self.clients, *tensor.shape[1:])

    def _stacked(self, tensor: Tensor) -> Tensor:
        tensor, axis = _transforms._unwrap_batched(tensor, self._level)
        return tensor[None] if axis is None else tensor.movedim(axis, 0) if axis else tensor

    def _mapped(self, tensor: Tensor) -> Any:
        return _transforms._add_batch_dim(tensor, 0, self._level)
