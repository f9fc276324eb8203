"""`lstm`, `transformer`, `cnn1d` and `unet`."""

import numpy as np
import pytest
import small
import torch

import hpcfl
from hpcfl.data.shape import SampleShape
from hpcfl.models import MODELS

TINY = {
    "lstm": {"width": 5, "layers": 2},
    "transformer": {"width": 6, "heads": 2},
    "cnn1d": {"widths": [15, 16], "kernel": 4},
}


def built(name, shape, **options):
    torch.manual_seed(0)
    return MODELS[name](shape, 3, **TINY.get(name, {}) | options).double().eval()


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_a_padded_text_gives_what_it_gives_alone(name, dense):
    model, lengths = built(name, SampleShape([9], 7, 0, dense)), torch.tensor([9, 1, 4])
    x = torch.randint(1, 7, (3, 9)) * (torch.arange(9) < lengths[:, None])
    unpadded = built(name, SampleShape([9], 7, None, dense))
    for output in (model(x, lengths), model(x)):
        for text, length, row in zip(x, lengths, output, strict=True):
            alone = unpadded(text[None, :length])[0]
            torch.testing.assert_close(row[:length] if dense else row, alone)


@pytest.mark.parametrize("name", TINY)
def test_a_position_sees_itself_and_earlier_ones_only(name):
    model, x = built(name, SampleShape([6, 2], dense=True)), torch.randn(1, 6, 2).double()
    changed = x.clone()
    changed[0, 3] += 1
    moved = (model(x) - model(changed))[0].abs().amax(1) > 1e-12
    assert moved.tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("name", TINY)
def test_the_channels_of_a_series_are_its_shorter_axis_unless_the_layout_says(name):
    x = torch.randn(4, 8, 2).double()
    last = built(name, SampleShape([8, 2]))(x)
    assert last.shape == (4, 3)
    torch.testing.assert_close(built(name, SampleShape([2, 8]))(x.mT), last)
    told = built(name, SampleShape([8, 2]), layout="chw")(x)
    torch.testing.assert_close(built(name, SampleShape([2, 8]), layout="hwc")(x.mT), told)
    assert not torch.allclose(told, last)
    one = built(name, SampleShape([8]))(x[:, :, 0])
    torch.testing.assert_close(built(name, SampleShape([8, 1]))(x[:, :, :1]), one)


@pytest.mark.parametrize("sides", [(2, 2), (8, 8), (7, 13)])
def test_unet_gives_an_output_for_each_pixel_of_any_image(sides):
    model = built("unet", SampleShape([2, *sides], dense=True), widths=[4, 4, 6])
    assert model(torch.randn(2, 2, *sides).double()).shape == (2, 3, *sides)


@pytest.mark.parametrize(
    ("shape", "options", "message", "remedy"),
    [
        ((4, 4), "model=lstm", "channels first or last", "model.layout=hwc"),
        ((4,), "model=cnn1d model.layout=chw", "no axis of channels", "model.layout=auto"),
        ((4,), "model=transformer model.heads=3", "cannot share a width of 64", "model.width=6"),
        ((4,), "model=lstm model.embedding=3", "is for tokens", None),
        ((4,), "model=cnn1d model.widths=[]", "model.widths", "model.widths=[2]"),
        ((1, 4, 4), "model=lstm", "a row of tokens or a series", None),
        ((1, 4, 4), "model=unet", "an output for each pixel", None),
    ],
)
def test_what_a_model_cannot_do_is_refused(shape, options, message, remedy, tmp_path):
    name, *options = options.split()
    source = small.blobs(sizes=(9,), shape=shape, test=3)
    given = {"source": source, "model": name.partition("=")[2], "rounds": 1}
    with pytest.raises(hpcfl.InputError, match=message):
        small.run(tmp_path, *options, **given)
    if remedy:
        assert np.isfinite(small.run(tmp_path, *options, remedy, **given).result["source_loss"])


def test_whole_numbers_that_are_read_as_a_series_are_pointed_out(tmp_path, capsys):
    def says(name, source, *options):
        small.run(tmp_path / name, "rounds=0", *options, source=source, model="cnn1d")
        return "if they are tokens, set input.tokens" in capsys.readouterr().err

    series = small.blobs()
    whole = series | {k: np.abs(3 * series[k]).astype(int) for k in ("x_train", "x_test")}
    assert says("whole", whole)
    assert not says("tokens", whole, "input.tokens=true") and not says("series", series)


@pytest.mark.parametrize("model", ["mlp", "linear", "cnn"])
def test_a_model_of_numbers_names_those_that_take_text(model, tmp_path):
    source = small.blobs() | {"x_train": ["ab"] * 32, "x_test": ["b"] * 30, "text": "x"}
    with pytest.raises(hpcfl.InputError, match="the samples are text; use lstm"):
        small.run(tmp_path, source=source, model=model)
