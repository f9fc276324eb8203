"""Step out of vmap for one operation, to work on the whole stack's tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function


class Unmap:
    """For one call of vmap. `marker` is any tensor that it maps over."""

    def __init__(self, marker: Tensor, clients: int) -> None:
        self._marker, self.clients, self.device = marker, clients, marker.device

    def __call__(self, function: Callable[..., Any], *tensors: Tensor | None) -> Any:
        """`function` takes and gives tensors with a client axis. Autograd follows it.

        That axis has length 1 in an argument that all clients share.
        """
        return _Unmapped.apply(function, self._marker, *tensors)

    def each(self, tensor: Tensor) -> Tensor:
        """Inside `function`: a row for each client, also where they share one."""
        return tensor.expand(self.clients, *tensor.shape[1:])


class _Unmapped(Function):
    """Only its rule for vmap ever runs, since the marker is mapped."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        raise RuntimeError("a stacked layer was called outside the model's forward pass")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, marker: Tensor, *tensors: Any) -> Any:
        stacked = (
            None if tensor is None else tensor[None] if axis is None else _first(tensor, axis)
            for tensor, axis in zip(tensors, axes[2:], strict=True)
        )
        return function(*stacked), 0


def _first(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, 0) if axis else tensor
