import pytest
import torch
import torch.nn.functional as F

from hpcfl.parts.vector import Vector, copied
from hpcfl.stacking.kernels.convolution import Convolution, convolve
from hpcfl.stacking.kernels.products import affine


def three_orders(function, *inputs):
    """The output, the gradient of a loss on it, and the gradient of that gradient's norm."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), inputs)
    return [output, *first, *second]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("channels", "sides", "kernel", "stride", "padding", "dilation"),
    [
        (1, (8, 10), 5, 1, (0, 0), 1),  # Space-to-depth throughout.
        (3, (8, 6), 3, 1, (1, 1), 1),
        (3, (6, 6), 5, 1, (2, 1), 1),
        (2, (8, 8), 7, 1, (4, 2), 1),
        (6, (6, 8), 5, 1, (2, 2), 1),  # Only the input gradient is packed.
        (3, (7, 8), 3, 1, (1, 1), 1),  # An odd side: no packing.
        (3, (9, 9), 3, 2, (1, 0), 2),
        (8, (1, 1), 3, 1, (1, 1), 1),  # Only the centre tap meets the image.
        (8, (2, 2), 3, 2, (1, 1), 1),
        (3, (4, 3), 3, 4, (1, 1), 1),
        (3, (2, 2), 7, 2, (3, 3), 1),
    ],
)
def test_convolution_equals_torchs_to_the_second_derivative(
    channels, sides, kernel, stride, padding, dilation, layout
):
    torch.manual_seed(0)
    x = torch.randn(2, 3 * channels, *sides).double().contiguous(memory_format=layout)
    w, b = torch.randn(12, channels, kernel, kernel).double() / 5, torch.randn(12).double()
    geometry = Convolution((stride, stride), padding, (dilation, dilation), 3)
    ours = three_orders(lambda *t: convolve(*t, geometry), x, w, b)
    theirs = three_orders(lambda *t: F.conv2d(*t, stride, padding, dilation, 3), x, w, b)
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("samples", "channels", "sides", "kernel", "padding"),
    [
        (2, 1, (8, 10), 5, (0, 0)),  # The pool picks among packed corners.
        (2, 3, (8, 6), 3, (1, 1)),
        (1, 4, (6, 6), 5, (0, 0)),  # A single output pixel.
        (2, 6, (8, 8), 5, (2, 2)),  # The pool is a step of its own.
        (2, 3, (7, 8), 3, (1, 1)),
    ],
)
def test_a_pooled_convolution_equals_torchs_two_steps(
    samples, channels, sides, kernel, padding, ties
):
    torch.manual_seed(0)
    x = torch.randn(samples, 3 * channels, *sides).double()
    w, b = torch.randn(12, channels, kernel, kernel).double() / 5, torch.randn(12).double()
    if ties:  # Sums of quarters are exact, so both must give the gradient to the first of equals.
        x, w, b = x.round().clamp(0, 1), (4 * w).round() / 4, b.round()
    geometry = Convolution((1, 1), padding, (1, 1), 3)
    ours = three_orders(lambda *t: convolve(*t, geometry, pooled=True), x, w, b)
    theirs = three_orders(lambda *t: F.max_pool2d(F.conv2d(*t, 1, padding, 1, 3), 2), x, w, b)
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


def test_affine_equals_a_linear_for_each_client_to_the_second_derivative():
    torch.manual_seed(0)
    inputs = [torch.randn(3, *shape).double() for shape in ((4, 5), (2, 5), (2,))]
    theirs = three_orders(lambda *t: torch.stack(list(map(F.linear, *t))), *inputs)
    torch.testing.assert_close(three_orders(affine, *inputs), theirs, rtol=1e-10, atol=1e-10)


def test_a_vectors_norm_covers_all_parts_and_has_a_zero_slope_at_zero():
    parts = {"conv": torch.ones(2, 10, 10, 7, 7), "bias": torch.ones(2, 141), "one": torch.zeros(2)}
    scale = torch.tensor([2.0, 0.0], requires_grad=True)
    norm = (Vector(parts).map(copied) * scale).norm()
    assert norm.tolist() == [142.0, 0.0]  # 4,900 + 141 is 71 squared.
    assert torch.autograd.grad(norm.sum(), scale)[0].tolist() == pytest.approx([71.0, 0.0])
