"""A grouped convolution that is quick to differentiate twice.

PyTorch's second derivative loops over the groups. A convolution is bilinear, so its forward pass,
its input gradient and its weight gradient each have derivatives made of the other two.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return _Forward.apply(_last(x), _last(weight), bias, geometry)


def _last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _backward(dy: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, which: int) -> Tensor:
    """Gradient number `which` (input, weight). Of that argument only the shape is read."""
    stride, padding, dilation, groups = geometry
    wanted = [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward(
        dy, x, weight, None, stride, padding, dilation, False, [0, 0], groups, wanted
    )[which]


class _Forward(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.geometry = geometry
        return F.conv2d(x, w, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, w), needs, dy = ctx.saved_tensors, ctx.needs_input_grad, _last(dy)
        return (
            _InputGradient.apply(dy, w, x.detach(), ctx.geometry) if needs[0] else None,
            _WeightGradient.apply(dy, x, w.detach(), ctx.geometry) if needs[1] else None,
            dy.sum((0, 2, 3)) if needs[2] else None,
            None,
        )


class _InputGradient(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, w: Tensor, like_x: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(dy, w)
        ctx.geometry = geometry
        return _backward(dy, like_x, w, geometry, 0)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
        (dy, w), needs, ddx = ctx.saved_tensors, ctx.needs_input_grad, _last(ddx)
        return (
            _Forward.apply(ddx, w, None, ctx.geometry) if needs[0] else None,
            _WeightGradient.apply(dy, ddx, w.detach(), ctx.geometry) if needs[1] else None,
            None,
            None,
        )


class _WeightGradient(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, like_w: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(dy, x)
        ctx.geometry = geometry
        return _backward(dy, x, like_w, geometry, 1)

    @staticmethod
    def backward(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
        (dy, x), needs, ddw = ctx.saved_tensors, ctx.needs_input_grad, _last(ddw)
        return (
            _Forward.apply(x, ddw, None, ctx.geometry) if needs[0] else None,
            _InputGradient.apply(dy, ddw, x.detach(), ctx.geometry) if needs[1] else None,
            None,
            None,
        )
