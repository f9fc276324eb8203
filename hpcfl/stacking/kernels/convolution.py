"""One grouped convolution for a whole stack, on [samples, clients * channels, height, width].

CPU kernels work on 8 or 16 channels at a time, and crawl on a layer with 1, 3 or 6. Such a layer
is computed after *space-to-depth*, which packs each 2x2 block of pixels into one pixel with four
times the channels. Input and output are both packed, and the kernel is spread out to match. That
takes more arithmetic and several times less time.
"""

import functools
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hpcfl.stacking.kernels.pooling import max_pool2d
from hpcfl.stacking.kernels.products import Product, multiply

_LAST = torch.channels_last
Pair = tuple[int, int]


@dataclass(frozen=True)
class Convolution:
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(
            _last(x), _last(w), bias, self.stride, self.padding, self.dilation, self.groups
        )

    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor:
        return self._backward(dy, like_x, w, 0)

    def weight_gradient(self, dy: Tensor, x: Tensor, like_w: Tensor) -> Tensor:
        return self._backward(dy, x, like_w, 1)

    def bias_gradient(self, dy: Tensor) -> Tensor:
        return dy.sum((0, 2, 3))

    def _backward(self, dy: Tensor, x: Tensor, w: Tensor, which: int) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation, False, [0, 0], self.groups)
        wanted = [which == 0, which == 1, False]
        tensors = _last(dy), _last(x), _last(w)
        return torch.ops.aten.convolution_backward(*tensors, None, *geometry, wanted)[which]


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, convolution: Convolution, pooled: bool = False
) -> Tensor:
    """`pooled`: give the largest output of each 2x2 block."""
    w, convolution = _without_idle_taps(x, w, convolution)
    product: Product = convolution
    if _is_thin(x, w, convolution):
        rows, columns = convolution.padding
        if rows % 2 or columns % 2:
            x, convolution = (
                F.pad(x, (columns, columns, rows, rows)),
                replace(convolution, padding=(0, 0)),
            )
        if pooled and w.shape[1] <= 4:
            return multiply(_PooledSpaceToDepth(convolution), x, w, bias)
        product = _SpaceToDepth(convolution, everywhere=w.shape[1] <= 4)
    y = multiply(product, x, w, bias)
    return max_pool2d(y, 2) if pooled else y


def _without_idle_taps(x: Tensor, w: Tensor, plain: Convolution) -> tuple[Tensor, Convolution]:
    """Where the output is a single pixel, the kernel's rim may meet nothing but padding."""
    sides = zip(x.shape[2:], w.shape[2:], plain.padding, plain.stride, strict=True)
    single = all(side + 2 * padding - kernel < stride for side, kernel, padding, stride in sides)
    top, left = plain.padding
    if (
        not single
        or plain.dilation != (1, 1)
        or not (0 < top < w.shape[2] and 0 < left < w.shape[3])
    ):
        return w, plain
    taps = w[:, :, top : top + x.shape[2], left : left + x.shape[3]]
    return taps.contiguous(memory_format=_LAST), replace(plain, padding=(0, 0))


def _is_thin(x: Tensor, w: Tensor, convolution: Convolution) -> bool:
    return (
        x.is_cpu
        and 1 <= w.shape[1] < 8
        and len(w) >= 2 * convolution.groups  # Depthwise convolutions have a good kernel.
        and convolution.stride == convolution.dilation == (1, 1)
        and w.shape[2] == w.shape[3] in (3, 5, 7)
        and x.shape[2] % 2 == x.shape[3] % 2 == 0
    )


class _SpaceToDepth:
    """Unless `everywhere`, only the input gradient, which is the slowest, takes the detour."""

    def __init__(self, plain: Convolution, everywhere: bool) -> None:
        self._plain, self._everywhere = plain, everywhere
        self._packed = replace(plain, padding=(plain.padding[0] // 2, plain.padding[1] // 2))
        self._input: tuple[Tensor, Tensor] | None = None
        self.bias_gradient = plain.bias_gradient

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if not self._everywhere:
            return self._plain.forward(x, w, bias)
        bias = None if bias is None else bias.repeat_interleave(4)
        return self._unpack_output(self._packed.forward(self._pack_input(x), _spread(w), bias))

    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor:
        samples, channels, height, width = like_x.shape
        like = _blank(dy, samples, 4 * channels, height // 2, width // 2)
        dx = self._packed.input_gradient(self._pack_output(dy), _spread(w), like)
        return F.pixel_shuffle(dx, 2)

    def weight_gradient(self, dy: Tensor, x: Tensor, like_w: Tensor) -> Tensor:
        if not self._everywhere:
            return self._plain.weight_gradient(dy, x, like_w)
        filters, channels, size, _ = like_w.shape
        like = _blank(dy, 4 * filters, 4 * channels, size // 2 + 1, size // 2 + 1)
        spread = self._packed.weight_gradient(self._pack_output(dy), self._pack_input(x), like)
        copies = spread.permute(0, 2, 3, 1).reshape(filters, -1)[:, _tap_places(channels, size)[1]]
        return copies.view(filters, 4, size, size, channels).sum(1).permute(0, 3, 1, 2)

    def _pack_input(self, x: Tensor) -> Tensor:
        """The forward pass's input comes again in every derivative."""
        if self._input is None:
            self._input = x.detach(), _space_to_depth(x)
        return self._input[1] if x.is_set_to(self._input[0]) else _space_to_depth(x)

    def _unpack_output(self, packed: Tensor) -> Tensor:
        return F.pixel_shuffle(packed, 2)

    def _pack_output(self, dy: Tensor) -> Tensor:
        return _space_to_depth(dy)


class _PooledSpaceToDepth(_SpaceToDepth):
    """A 2x2 max pool picks one of a packed block's four corners, so nothing is unpacked.

    The first forward pass picks. With those places fixed, the whole is still a product.
    """

    def __init__(self, plain: Convolution) -> None:
        super().__init__(plain, everywhere=True)
        self._picked: Tensor | None = None  # [samples, outputs]: places in a packed sample

    def _unpack_output(self, packed: Tensor) -> Tensor:
        samples, channels, height, width = packed.shape
        values = packed.permute(0, 2, 3, 1).reshape(samples, -1)
        if self._picked is None:
            # As rows of [corner, output], the pooling kernel compares many outputs at once.
            rows, outputs = samples * height, width * channels // 4
            by_corner = F.channel_shuffle(values.view(1, rows, 1, -1).permute(0, 3, 1, 2), outputs)
            by_corner = by_corner.permute(0, 2, 3, 1).reshape(rows, 1, 4, outputs)
            y, corner = F.max_pool2d_with_indices(by_corner.permute(0, 3, 1, 2), (1, 4))
            self._picked = corner.view(samples, -1).add_(torch.arange(0, values.shape[1], 4))
        else:
            y = values.gather(1, self._picked)
        return y.view(samples, height, width, -1).permute(0, 3, 1, 2)

    def _pack_output(self, dy: Tensor) -> Tensor:
        assert self._picked is not None
        samples, channels, height, width = dy.shape
        packed = dy.new_zeros(samples, height, width, 4 * channels)
        packed.view(samples, -1).scatter_(1, self._picked, dy.permute(0, 2, 3, 1).flatten(1))
        return packed.permute(0, 3, 1, 2)


def _last(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous(memory_format=_LAST)
    # An axis of length 1 may keep any stride, and some kernels then mistake the layout.
    _, channels, height, width = tensor.shape
    strides = (height * width * channels, 1, width * channels, channels)
    return tensor if tensor.stride() == strides else tensor.as_strided(tensor.shape, strides)


def _blank(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=_LAST)


def _space_to_depth(x: Tensor) -> Tensor:
    """`pixel_unshuffle(x, 2)` in channels-last order, several times faster."""
    samples, channels, height, width = x.shape
    last = x.is_contiguous(memory_format=_LAST)
    values = (x.permute(0, 2, 3, 1) if last else x).flatten(1)
    blocks = values.index_select(1, _pixel_places(channels, height, width, last))
    return blocks.view(samples, height // 2, width // 2, 4 * channels).permute(0, 3, 1, 2)


def _spread(w: Tensor) -> Tensor:
    """The kernel that does on packed images what `w` does on plain ones."""
    filters, channels, size, _ = w.shape
    taps = F.pad(w.permute(0, 2, 3, 1).reshape(filters, -1), (0, 1))
    spread = taps.index_select(1, _tap_places(channels, size)[0])
    return spread.view(4 * filters, size // 2 + 1, size // 2 + 1, -1).permute(0, 3, 1, 2)


@functools.lru_cache(maxsize=8)
def _pixel_places(channels: int, height: int, width: int, last: bool) -> Tensor:
    """Where in a sample's memory each of its packed values lies."""
    numbers = torch.arange(channels * height * width).view(1, channels, height, width)
    if last:
        numbers = numbers.view(1, height, width, channels).permute(0, 3, 1, 2)
    return F.pixel_unshuffle(numbers, 2).permute(0, 2, 3, 1).flatten()


@functools.cache
def _tap_places(channels: int, size: int) -> tuple[Tensor, Tensor]:
    """Which tap stands at each place of a spread filter, and where each tap's four copies stand.

    The output at corner (a, b) sees the kernel moved down by a and right by b. The number after
    the last tap stands for zero.
    """
    count = channels * size * size
    taps = torch.arange(count).view(size, size, channels).permute(2, 0, 1)
    moved = [F.pad(taps, (b, 1 - b, a, 1 - a), value=count) for a in (0, 1) for b in (0, 1)]
    places = F.pixel_unshuffle(torch.stack(moved), 2).permute(0, 2, 3, 1).reshape(4, -1)
    copies = places.argsort(1)[:, :count] + torch.arange(4)[:, None] * places.shape[1]
    return places.flatten(), copies.flatten()
