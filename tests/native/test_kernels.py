"""The kernels as they are installed."""

import pytest
import torch
from native.cases import CASES

from hpcfl.native import library, matrices
from hpcfl.native.convolution import SparseConvolution

pytestmark = pytest.mark.skipif(bool(library.obstacle()), reason=str(library.obstacle()))


@pytest.fixture(autouse=True)
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", library.DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_and_its_derivatives_equal_torch_in_float64(case, dtype):
    for seed in range(CASES[case]):
        case(seed, dtype)


@pytest.mark.parametrize("case", CASES)
def test_the_bits_do_not_depend_on_the_number_of_threads(case, monkeypatch):
    def results(threads):
        # Only the kernels are told, since torch's own bits do depend on it.
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        found = [case(seed, torch.float64) for seed in (1, 5, 7)]
        return [t.detach().numpy().tobytes() for tensors in found for t in tensors.values()]

    assert results(1) == results(2) == results(5)


def test_grey_images_that_only_seem_to_have_three_channels_are_read_in_place():
    x, w = (
        torch.randn(2, 3, 1, 8, 8).double().expand(2, 3, 3, 8, 8),
        torch.randn(2, 4, 3, 3, 3).double(),
    )
    found = SparseConvolution(x, w, (0, 0), False, False).forward(x, w, None)
    torch.testing.assert_close(found[1], torch.nn.functional.conv2d(x[1], w[1]))


def test_tensors_that_do_not_fit_never_reach_the_c():
    x, w = torch.ones(2, 3, 4, 8, 8), torch.ones(2, 5, 4, 3, 3)
    with pytest.raises(ValueError, match="do not fit"):
        SparseConvolution(x[:, :, :3], w, (0, 0), True, True)
    for wrong in (x[:, :2], x.double(), x.to("meta")):
        with pytest.raises(ValueError, match=r"expected torch\.float32"):
            SparseConvolution(x, w, (0, 0), True, True).forward(wrong, w, None)
    with pytest.raises(ValueError, match=r"expected torch\.float32"):
        matrices.product(torch.ones(2, 3, 4), torch.ones(2, 5, 6))


def test_tensors_that_are_only_marked_as_zero_or_negated_are_read_rightly():
    ones = torch.ones(1, 2, 2)
    assert matrices.product(torch._efficientzerotensor(1, 2, 2), ones).eq(0).all()
    assert matrices.product(torch._neg_view(ones), ones).eq(-2).all()
