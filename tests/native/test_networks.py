"""Random convolutional networks train on the native kernels as they do in a plain loop."""

import random

import numpy as np
import pytest
import small
import torch
import torch.nn.functional as F
from cluster.scenes import need
from methods.trials import agree
from torch import nn

from hpcfl.data.inputs import Inputs
from hpcfl.data.options import InputOptions
from hpcfl.native import library
from hpcfl.stacking.kernels.inference import NativeInference

SHAPE = (2, 13, 12)


@pytest.fixture(autouse=True)
def called(monkeypatch):
    """The names of the kernels that have run."""
    need("kernels", not library.obstacle(), f"no native kernels: {library.obstacle()}")
    names, run = set(), library.Job.run
    monkeypatch.setattr(
        library.Job, "run", lambda job, k, dtype: (names.add(k), run(job, k, dtype))
    )
    return names


class Branching(nn.Module):
    """The result of `first` is read twice, so `then` cannot be taken over."""

    def __init__(self, first, then):
        super().__init__()
        self.first, self.then = first, then

    def forward(self, x):
        y = self.first(x)
        return self.then(y) + y.mean((2, 3), keepdim=True)


def network(seed):
    rng, layers, channels = random.Random(seed), [], SHAPE[0]
    torch.manual_seed(seed)
    for _ in range(2):
        filters, kernel = rng.choice([4, 6, 18, 34]), rng.randint(1, 5)
        padding = rng.choice([{}, {}, {"padding_mode": "reflect"}, {"stride": 2}]) | {
            "padding": kernel // 2
        }
        norms = [
            nn.BatchNorm2d(filters, momentum=rng.choice([0.1, None]), affine=rng.random() < 0.7),
            nn.GroupNorm(2, filters, affine=rng.random() < 0.7),
            None,
        ]
        # A bias before BatchNorm has no gradient but for rounding errors.
        norm, pool = rng.choice(norms), nn.MaxPool2d(2) if "stride" not in padding else None
        conv = nn.Conv2d(channels, filters, kernel, bias=norm is not norms[0], **padding)
        ends = rng.choice(
            [[nn.ReLU(), pool], [pool, nn.ReLU()], [nn.ReLU()], [pool], [nn.Tanh(), pool]]
        )
        block = [
            layer for layer in (conv.requires_grad_(rng.random() < 0.85), norm, *ends) if layer
        ]
        if rng.random() < 0.25:
            cut = rng.randint(1, len(block))
            block = [Branching(nn.Sequential(*block[:cut]), nn.Sequential(*block[cut:]))]
        layers, channels = layers + block, filters
    features = nn.Sequential(*layers, nn.Flatten()).eval()
    head = nn.Linear(features(torch.zeros(1, *SHAPE)).shape[1], 3)
    return nn.Sequential(features, head).double().train()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", {"name": "fedgtst", "xi": 0.001}], ids=str)
def test_a_random_network_is_stacked_and_equals_the_plain_loop(algorithm, called, tmp_path, capsys):
    data = small.blobs(sizes=(9, 6, 5), shape=SHAPE, test=3)
    data["x_train"] = data["x_train"].astype(float)
    options = {"data": data, "rounds": 2, "client": {"lr": 0.002}, "engine": {"kernels": "native"}}
    if algorithm != "fedavg":
        options["algorithm"] = algorithm
    for seed in range(algorithm == "fedavg", 28, 2):
        agree(tmp_path / str(seed), model=lambda *_, seed=seed: network(seed), **options)
        assert "one at a time" not in capsys.readouterr().out, network(seed)
    assert {"convolve", "convolve_wide", "plane_moments", "scale_planes"} <= called
    assert algorithm == "fedavg" or {"convolve_at_picks", "scale_at_picks"} <= called


def test_a_module_gives_the_same_outputs_with_the_kernels_for_inference(called):
    x = torch.randn(3, *SHAPE, generator=torch.Generator().manual_seed(0)).double()
    x[0, 0, 5, 5] = torch.nan
    for seed in range(20):
        with torch.no_grad():
            module = network(seed).eval()
            expected = module(x), F.max_pool2d(x, 2), F.max_pool2d(x, 2, ceil_mode=True)
            with NativeInference():
                found = module(x), F.max_pool2d(x, 2), F.max_pool2d(x, 2, ceil_mode=True)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12, equal_nan=True)
    assert called == {"convolve"}


def test_a_module_that_takes_gradients_in_inference_still_gets_them(called):
    x, w = torch.ones(1, 1, 3, 3, requires_grad=True), torch.full((1, 1, 3, 3), 2.0)
    with torch.no_grad(), NativeInference(), torch.enable_grad():
        F.conv2d(x, w).sum().backward()
    assert torch.equal(x.grad, w) and not called


@pytest.mark.parametrize("size", [(8, 8), (12, 12), (5, 5), (9, 7)])
def test_stored_pixels_become_the_same_inputs(size):
    stored = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (4, 3, 8, 8), np.uint8))
    inputs = Inputs(InputOptions(mean=[0.1, 0.2, 0.3], std=0.5), (3, *size), True)
    scaled = F.interpolate(stored.double() / 255, size, mode="bilinear", antialias=min(size) < 8)
    expected = (scaled - torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)[:, None, None]) / 0.5
    torch.testing.assert_close(
        inputs(stored, torch.float64, native=True), expected, rtol=0, atol=1e-13
    )


class UnitFeatures(nn.Module):
    """Features of zero would make NaN, which no mask removes from the gradient."""

    def __init__(self, shape, classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(shape[0], 4, 3), nn.LazyLinear(classes)

    def forward(self, x):
        features = F.max_pool2d(self.conv(x).relu(), 2).flatten(1)
        return self.head(features / features.square().sum(1, keepdim=True).pow(0.5))


class ChannelsLast(UnitFeatures):
    def forward(self, x):
        pixels = self.conv(x.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1)
        return self.head(pixels.view(len(x), -1))


class Attending(UnitFeatures):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        tokens = self.conv(x).flatten(2).mT[:, :6]
        unused = (torch.arange(6) > 3).expand(len(x), 6)
        return self.head(self.encoder(tokens, src_key_padding_mask=unused).mean(1))


class ReusedNorm(UnitFeatures):
    """First on torch's kernel, after a convolution with a stride, and then on the native one."""

    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.strided, self.norm = nn.Conv2d(shape[0], 4, 3, 2), nn.BatchNorm2d(4)

    def forward(self, x):
        first, second = self.norm(self.strided(x)), self.norm(self.conv(x))
        return self.head(torch.cat([first.flatten(1), second.flatten(1)], 1))


@pytest.mark.slow
def test_code_that_is_compiled_as_one_graph_runs_in_inference():
    convolve, x = (
        torch.compile(lambda x: F.conv2d(x, x), fullgraph=True, backend="eager"),
        torch.ones(1, 1, 3, 3),
    )
    with torch.no_grad(), NativeInference():
        assert convolve(x).item() == 9


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("model", [UnitFeatures, ChannelsLast, Attending, ReusedNorm])
def test_the_kernels_change_only_the_low_bits_of_weights_and_scores(model, tmp_path, capsys):
    def run(kernels):
        engine = {"precision": "float64", "kernels": kernels, "threads": 1, "device": "cpu"}
        source = small.blobs(sizes=(3, 9, 6), shape=SHAPE, test=4)
        done = small.run(tmp_path / kernels, source=source, model=model, engine=engine, rounds=1)
        return done, "one at a time" in capsys.readouterr().out

    (ours, unstacked), (theirs, also_unstacked) = run("native"), run("torch")
    assert unstacked == also_unstacked == (model is ChannelsLast)
    assert small.distance(ours.weights(), theirs.weights()) < 1e-12
    assert ours.result["source_loss"] == pytest.approx(theirs.result["source_loss"], abs=1e-12)


def test_a_second_relu_in_place_is_stacked_and_changes_nothing(tmp_path):
    def weights(relus):
        def model(shape, classes):
            again = [nn.ReLU(inplace=True) for _ in range(relus - 1)]
            return nn.Sequential(nn.Linear(shape[0], 5), nn.ReLU(), *again, nn.Linear(5, classes))

        return small.run(tmp_path / str(relus), model=model).weights().values()

    assert all(torch.equal(a, b) for a, b in zip(weights(1), weights(2), strict=True))
