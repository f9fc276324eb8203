"""A 1-D convolution as a native matrix product, whose rows overlap in memory.

With channels last, the values that one output reads lie side by side, so nothing is unfolded. A
client's samples lie end to end, and the outputs that straddle two of them are dropped.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpcfl.native import matrices
from hpcfl.stacking.kernels.products import multiply


def convolve_series(x: Tensor, w: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """[clients, samples, in, positions] by [clients, out, in, kernel], with a stride of 1."""
    padded, further = F.pad(x.mT, (0, 0, padding, padding)), w.shape[3] - 1
    samples, positions = padded.shape[1:3]
    y = multiply(_Overlapping(), padded.flatten(1, 2), w.permute(0, 3, 2, 1).contiguous(), bias)
    return y.unflatten(1, (samples, positions))[:, :, : positions - further].mT


class _Overlapping:
    """`x` is [clients, rows, in], and `w` [clients, kernel, in, out]. The last rows of y are 0."""

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        windows, y = _windows(x, w.shape[1]), x.new_empty(*x.shape[:2], w.shape[3])
        y[:, windows.shape[1] :] = 0
        matrices.add_product(y[:, : windows.shape[1]], windows, w.flatten(1, 2), bias, beta=0)
        return y

    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor:
        zeros = dy.new_zeros(len(dy), further := w.shape[1] - 1, dy.shape[2])
        padded = torch.cat([zeros, dy[:, : dy.shape[1] - further], zeros], 1)
        mirrored = w.flip(1).transpose(1, 2).flatten(2)
        return matrices.product(_windows(padded, 1 + further), mirrored.mT)

    def weight_gradient(self, dy: Tensor, x: Tensor, like_w: Tensor) -> Tensor:
        windows = _windows(x, like_w.shape[1])
        return matrices.product(windows.mT, dy[:, : windows.shape[1]]).view(like_w.shape)

    def bias_gradient(self, dy: Tensor) -> Tensor:
        return dy.sum(1)  # The rows that get no bias are dropped, so they have no gradient.


def _windows(rows: Tensor, kernel: int) -> Tensor:
    """[clients, rows - kernel + 1, kernel * channels], as a view."""
    return rows.contiguous().flatten(1).unfold(1, kernel * rows.shape[2], rows.shape[2])
