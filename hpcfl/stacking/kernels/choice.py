"""Which kernel computes a convolution when the native ones are on.

The choice follows from the layer's shapes alone, so it is the same on every rank and in every run.
Changing a limit changes the low bits of runs that were saved with `engine.kernels = "native"`.
"""

import enum

import torch
from torch import nn

from hpcfl.native.convolution import can_count


class Kernel(enum.Enum):
    TORCH = enum.auto()
    SPARSE = enum.auto()
    WIDE = enum.auto()


def choose_kernel(
    conv: nn.Conv2d,
    image: torch.Size,
    output: torch.Size,
    pooled: bool,
    rectified: bool,
    normalised: bool,
) -> Kernel:
    """`image` and `output` are one sample's, before any pool."""
    channels, filters, pixels = conv.in_channels, conv.out_channels, output[1:].numel()
    if conv.groups > 1 or not (image.numel() and output.numel()):
        return Kernel.TORCH
    _, right, _, bottom = conv._reversed_padding_repeated_twice
    fits = conv.stride == conv.dilation == (1, 1) and can_count(image, filters, (bottom, right))
    # The fewer outputs count, the more channels the sparse passes can take and still be quicker.
    if conv.kernel_size == (1, 1) or pixels < 16:
        most_channels = 16
    else:
        most_channels = 256 if pooled else 64 if rectified else 32 if normalised else 16
    if fits and channels <= most_channels:
        return Kernel.SPARSE
    return Kernel.WIDE if channels > 16 and pixels <= 64 else Kernel.TORCH
