"""The passes over whole images that BatchNorm and GroupNorm need. See `c/planes.c`.

Images are [clients, samples, channels, height, width], and all else [clients, samples, channels].
"""

from typing import Any

import torch
from torch import Tensor

from hpcfl.native.library import Job, address, checked, fields


class _Planes(Job):
    _fields_ = fields("planes height width side rectified *x *scale *shift *y *picks")


class Moments(torch.autograd.Function):
    """The mean and the variance of each channel of each image."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        planes = checked(x.dtype, (x, x.shape))[0].contiguous()
        mean, variance = x.new_empty(x.shape[:3]), x.new_empty(x.shape[:3])
        job = _Planes(0, mean.numel(), *x.shape[3:], 1, 0, *map(address, (planes, variance, mean)))
        job.run("plane_moments", x.dtype)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        pixels = x.shape[3:].numel()
        slope = of_variance * (2 / pixels)
        level = of_mean / pixels - slope * mean
        return (x * slope[..., None, None]).add_(level[..., None, None])


class ScaledPool:
    """`x * scale + shift`, then perhaps a 2x2 max pool and a ReLU.

    One call of one layer. Its first forward pass makes the picks, which all later ones keep.
    """

    def __init__(self, x: Tensor, pooled: bool, rectified: bool) -> None:
        self._x, self._dtype, side = x.shape, x.dtype, 1 + pooled
        self._y = torch.Size((*x.shape[:3], x.shape[3] // side, x.shape[4] // side))
        self._sizes = (x.shape[:3].numel(), *x.shape[3:], side, rectified)
        self._picks: Tensor | None = None

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y, kernel = x.new_empty(self._y), "scale_at_picks"
        if self._picks is None:
            self._picks, kernel = torch.empty(self._y, dtype=torch.uint8), "scale_planes"
        self._run(kernel, x, w, bias, y)
        return y

    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor:
        dx = dy.new_empty(self._x)
        self._run("scale_input_gradient", dx, w, None, dy)
        return dx

    def parameter_gradients(self, dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        of_scale, of_shift = dy.new_empty(self._x[:3]), dy.new_empty(self._x[:3])
        self._run("scale_factor_gradients", x, of_scale, of_shift, dy)
        return of_scale, of_shift

    def _run(self, kernel: str, x: Tensor, scale: Tensor, shift: Tensor | None, y: Tensor) -> None:
        shapes = (x, self._x), (scale, self._x[:3]), (shift, self._x[:3]), (y, self._y)
        given = (*checked(self._dtype, *shapes), self._picks)
        tensors = [t if t is None else t.contiguous() for t in given]
        _Planes(0, *self._sizes, *map(address, tensors)).run(kernel, self._dtype)
