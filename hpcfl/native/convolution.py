"""The passes of a convolution with its bias, 2x2 max pool and ReLU. See `c/convolution.h`.

Images are [clients, samples, channels, height, width], and weights [clients, filters, channels,
rows, columns]. A product with an exact zero gradient is skipped, so zero times infinity adds
nothing, where torch's dense kernels make NaN of it.
"""

import torch
from torch import Tensor

from hpcfl.native.library import Job, address, checked, client_rows, fields

DEAD = 4


class _Convolution(Job):
    _fields_ = fields(
        "clients samples channels height width filters kernel_height kernel_width top left "
        "pooled rectified *x x_client x_sample x_channel *w w_client *bias bias_client "
        "*y *picks"
    )


def can_count(image: torch.Size, filters: int, padding: tuple[int, int]) -> bool:
    """Whether one sample is small enough, since the C counts within it in 32 bits."""
    pixels = (image[1] + 2 * padding[0]) * (image[2] + 2 * padding[1])
    return max(image[0], filters, 16) * pixels <= 1 << 26


class SparseConvolution:
    """One call of one layer. Its first forward pass makes the picks, which all later ones keep."""

    def __init__(
        self, x: Tensor, w: Tensor, padding: tuple[int, int], pooled: bool, rectified: bool
    ) -> None:
        self._x, self._w, self._dtype = x.shape, w.shape, x.dtype
        sides = zip(x.shape[3:], padding, w.shape[3:], strict=True)
        rows, columns = (
            (side + 2 * pad - kernel + 1) // (1 + pooled) for side, pad, kernel in sides
        )
        self._y = torch.Size((*x.shape[:2], w.shape[1], rows, columns))
        if (len(w), w.shape[2]) != (len(x), x.shape[2]) or min(*self._y, *self._w, *self._x) < 1:
            raise ValueError(f"filters of shape {w.shape} do not fit images of shape {x.shape}")
        self._sizes = (*x.shape, w.shape[1], *w.shape[3:], *padding, pooled, rectified)
        self._pooled, self._selects = pooled, pooled or rectified
        self._picks: Tensor | None = None

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y, picks = x.new_empty(self._y), self._picks
        if picks is None:
            self._picks = torch.empty(self._y, dtype=torch.uint8) if self._selects else None
            self._run("convolve", x, w, bias, y, self._picks)
        elif self._pooled:
            self._run("convolve_at_picks", x, w, bias, y, picks)
        else:  # A ReLU alone leaves too many outputs for the sparse pass to pay.
            self._run("convolve", x, w, bias, y, None, rectified=False)
            y.masked_fill_(picks == DEAD, 0)
        return y

    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor:
        dx = dy.new_empty(self._x)
        self._run("convolution_input_gradient", dx, w, None, dy, self._picks)
        return dx

    def parameter_gradients(self, dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        clients, filters, channels, *kernel = self._w
        dw = dy.new_empty(clients, filters, *kernel, channels).permute(0, 1, 4, 2, 3)
        db = dy.new_empty(clients, filters)
        self._run("convolution_weight_gradient", x, dw, db, dy, self._picks)
        return dw, db

    def _run(
        self,
        kernel: str,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        y: Tensor,
        picks: Tensor | None,
        rectified: bool = True,
    ) -> None:
        """What the kernel writes has the right layout already, so only what it reads is copied."""
        shapes = (x, self._x), (w, self._w), (bias, self._w[:2]), (y, self._y)
        x, w, bias, y = checked(self._dtype, *shapes)
        x = x if x.stride()[3:] == (self._x[4], 1) else x.contiguous()
        w, y = client_rows(w.permute(0, 1, 3, 4, 2)), y.contiguous()
        bias = None if bias is None else client_rows(bias)
        job = _Convolution(0, *self._sizes, address(x), *x.stride()[:3])
        job.w, job.w_client, job.y, job.picks = address(w), w.stride(0), address(y), address(picks)
        if bias is not None:
            job.bias, job.bias_client = address(bias), bias.stride(0)
        job.rectified &= rectified
        job.run(kernel, self._dtype)
