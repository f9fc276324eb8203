import numpy as np
import pytest
import torch
from data.stores import build, noise, npz, whole
from PIL import Image

from hpcfl.data.inputs import Inputs
from hpcfl.data.options import InputOptions
from hpcfl.errors import InputError

X = noise(12, 3, 8, 8)


def fit(x, shape, draws=None, **options):
    inputs = Inputs(InputOptions(**options), shape, images=True)
    return inputs(torch.from_numpy(x), torch.float64, draws).numpy()


@pytest.mark.parametrize("x", [X, X[:, 0]])
def test_bytes_and_floats_give_the_same_model_input(x, tmp_path):
    seen = []
    for form in (x, x / 255, x * 1.0):
        store = build(npz(tmp_path, x_train=form, x_test=form[:3]), images=True)
        seen.append(fit(whole(store), (3, 6, 6), mean=0.5, std=0.25))
    assert np.array_equal(seen[0], seen[1]) and np.array_equal(seen[0], seen[2])


@pytest.mark.parametrize("side", [5, 13])
def test_resizing_agrees_with_pillow(side):
    plane = Image.fromarray(X[0, 1].astype(np.float32) / 255)
    expected = plane.resize((side, side), Image.Resampling.BILINEAR)
    assert np.allclose(fit(X, (3, side, side))[0, 1], expected, atol=1e-6)


def test_channels_and_normalisation():
    grey = Image.fromarray(X[0].transpose(1, 2, 0)).convert("F")
    assert np.allclose(fit(X, (1, 8, 8))[0, 0] * 255, grey, atol=1e-3)
    fitted = fit(
        np.full((1, 1, 8, 8), 51, np.uint8), (3, 8, 8), mean=[0, 0.2, 0.4], std=[1, 2, 0.1]
    )
    assert np.allclose(fitted[0, :, 3, 3], [0.2, 0, -2])


def test_crop_and_flip_follow_from_the_draws():
    draws = torch.tensor([[0.9, 0.5, 0.5], [0.1, 0.5, 0.5], [0.9, 0.0, 0.999]])
    fitted = fit(X[:3], (3, 8, 8), draws, crop=2, flip=True)
    shifted = np.pad(X[2], ((0, 0), (2, 2), (2, 2)))[:, :8, 4:]
    assert np.array_equal(fitted, np.array([X[0], X[1, ..., ::-1], shifted]) / 255)
    assert np.array_equal(fit(X, (3, 8, 8), crop=2, flip=True), X / 255)


def test_rows_are_never_treated_as_images(tmp_path):
    rows = build(npz(tmp_path))
    with pytest.raises(InputError, match=r"input\.size: applies to images"):
        Inputs.for_source(InputOptions(size=8), rows)
    with pytest.raises(InputError, match="target: its rows"):
        Inputs(InputOptions(), (3, 8, 8), images=True).check(rows, "target")


def test_normalising_leaves_the_given_images_alone():
    x = np.ones((2, 3, 4, 4))
    assert (fit(x, (3, 4, 4), mean=0.5, std=0.25) == 2).all()
    assert (x == 1).all()
