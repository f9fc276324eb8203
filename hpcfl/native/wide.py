"""The passes of a convolution with many channels on a small image, with any stride and dilation.

Images are [clients, samples, channels, height, width], and lie channels-last in memory, as they do
for torch's kernels.
"""

import torch
from torch import Tensor

from hpcfl.native.library import Job, address, checked, client_rows, fields

Pair = tuple[int, int]
_IMAGES = "*_ _client _sample _row _column _height _width _channels"


class _Wide(Job):
    _fields_ = fields(
        f"clients samples {_IMAGES.replace('_', 'x_')} {_IMAGES.replace('_', 'y_')} "
        "*w w_client kernel_height kernel_width stride_down stride_right top left "
        "dilation_down dilation_right forward"
    )


class WideConvolution:
    def __init__(self, x: Tensor, w: Tensor, stride: Pair, padding: Pair, dilation: Pair) -> None:
        self._x, self._w, self._dtype = x.shape, w.shape, x.dtype
        self._geometry = (*w.shape[3:], *stride, *padding, *dilation)
        sides = zip(x.shape[3:], w.shape[3:], stride, padding, dilation, strict=True)
        rows, columns = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides)
        self._y = torch.Size((*x.shape[:2], w.shape[1], rows, columns))
        if (len(w), w.shape[2]) != (len(x), x.shape[2]) or min(*self._y, *self._w, *self._x) < 1:
            raise ValueError(f"filters of shape {w.shape} do not fit images of shape {x.shape}")

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y = self._blank(self._y)
        y = y.zero_() if bias is None else y.copy_(bias[:, None, :, None, None])
        self._run("convolve_wide", x, w, y, forward=True)
        return y

    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor:
        dx = self._blank(self._x).zero_()
        self._run("convolve_wide", dx, w, dy)
        return dx

    def weight_gradient(self, dy: Tensor, x: Tensor, like_w: Tensor) -> Tensor:
        clients, filters, channels, *kernel = self._w
        dw = dy.new_empty(clients, filters, *kernel, channels).permute(0, 1, 4, 2, 3)
        self._run("wide_weight_gradient", x, dw, dy)
        return dw

    def bias_gradient(self, dy: Tensor) -> Tensor:
        return dy.sum((1, 3, 4))

    def _blank(self, shape: torch.Size) -> Tensor:
        clients, samples, channels, *sides = shape
        blank = torch.empty(samples, *sides, clients, channels, dtype=self._dtype)
        return blank.permute(3, 0, 4, 1, 2)

    def _run(self, kernel: str, x: Tensor, w: Tensor, y: Tensor, forward: bool = False) -> None:
        """What the kernel writes has the right layout already, so only what it reads is copied."""
        x, w, y = checked(self._dtype, (x, self._x), (w, self._w), (y, self._y))
        x, y = (t if t.stride(2) == 1 else self._blank(t.shape).copy_(t) for t in (x, y))
        w = client_rows(w.permute(0, 1, 3, 4, 2))
        weights = (address(w), w.stride(0), *self._geometry)
        _Wide(0, *x.shape[:2], *_images(x), *_images(y), *weights, forward).run(kernel, self._dtype)


def _images(tensor: Tensor) -> tuple[int, ...]:
    client, sample, _, row, column = tensor.stride()
    return tensor.data_ptr(), client, sample, row, column, *tensor.shape[3:], tensor.shape[2]
