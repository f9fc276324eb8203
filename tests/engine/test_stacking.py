"""Whatever a module does, stacked clients end where clients alone, on the plain module, do."""

import random

import pytest
import small
import torch
import torch.nn.functional as F
from torch import nn

import hpcfl
from hpcfl.experiment import setup
from hpcfl.stacking.plain import PlainRunner


class Net(nn.Module):
    """A convolution, anything in between, and a head."""

    def __init__(self, middle, **layers):
        super().__init__()
        self.conv, self.middle = nn.Conv2d(1, 4, 3), middle
        self.layers = nn.ModuleDict(layers)
        self.head = nn.LazyLinear(3)

    def forward(self, x):
        return self.head(self.middle(self.conv(x), self.layers).flatten(1))


def through(*layers):
    return Net(lambda x, m: m.all(x), all=nn.Sequential(*layers))


def frozen():
    model = through(nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 5, bias=False))
    model.conv.requires_grad_(False)
    model.layers.all[2].requires_grad_(False)
    return model


def tied():
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    second.weight = first.weight
    return through(nn.Flatten(), first, nn.Tanh(), second, nn.Tanh(), first)


class FrozenStatistics(Net):
    def train(self, mode=True):
        super().train(mode)
        self.layers.norm.eval()
        return self


def hooked():
    model = through(nn.Tanh())
    model.conv.register_forward_hook(lambda module, given, output: output.flip(1))
    return model


def in_place(x, layers):
    F.relu(x, inplace=True)
    return x


STACKABLE = {
    "cat": lambda: Net(lambda x, m: torch.cat([x, x.tanh()], dim=1)),
    "cat along the width": lambda: Net(lambda x, m: torch.cat((x, x * x), -1)),
    "view": lambda: Net(lambda x, m: x.view(x.size(0), 8, -1).softmax(1).view(-1, 64)),
    "softmax": lambda: Net(lambda x, m: F.log_softmax(x, dim=1) + m.s(x), s=nn.Softmax(-1)),
    "mean": lambda: Net(lambda x, m: x - x.mean((2, 3), keepdim=True) / x.shape[1]),
    "pool by size": lambda: Net(
        lambda x, m: F.avg_pool2d(F.max_pool2d(x.relu(), 2), x.size(3) // 2)
    ),
    "pool beside another reader": lambda: Net(lambda x, m: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2)),
    "pools": lambda: through(nn.ReLU(True), nn.MaxPool2d(3, 1, 1), nn.AdaptiveAvgPool2d(3)),
    "padding": lambda: through(
        nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect", groups=2)
    ),
    "batch norm": lambda: through(
        nn.BatchNorm2d(4), nn.Flatten(), nn.BatchNorm1d(64, momentum=None)
    ),
    "bare batch norm": lambda: through(nn.BatchNorm2d(4, affine=False, track_running_stats=False)),
    "frozen statistics": lambda: FrozenStatistics(lambda x, m: m.norm(x), norm=nn.BatchNorm2d(4)),
    "other norms": lambda: through(nn.GroupNorm(2, 4), nn.GELU(), nn.LayerNorm([4, 4])),
    "linear on rows": lambda: through(nn.Linear(4, 6), nn.Flatten(2), nn.BatchNorm1d(4)),
    "wide linear": lambda: through(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)),
    "unused layer": lambda: Net(lambda x, m: x, spare=nn.Linear(2, 2)),
    "frozen": frozen,
    "tied": tied,
}
UNSTACKABLE = {
    "softmax works across": lambda: Net(lambda x, m: x.softmax(0)),
    "mean does not keep": lambda: Net(lambda x, m: x - x.mean(0)),
    "depends on the size of the batch": lambda: Net(lambda x, m: x / x.size(0)),
    "view does not keep": lambda: Net(lambda x, m: x.view(4, -1).softmax(1).view(-1, 64)),
    "cannot be traced": lambda: Net(lambda x, m: x if x.sum() > 0 else -x),
    "flip is not on the list": lambda: Net(lambda x, m: x.flip(0)),
    "PReLU": lambda: through(nn.PReLU()),
    "has a hook": hooked,
    "random numbers": lambda: Net(lambda x, m: x * random.random()),
    "other results": lambda: Net(in_place),
}


def weights(out, make, *overrides):
    data = small.blobs(sizes=(9, 7, 5, 12), shape=(1, 6, 6))
    settings = ("engine.precision=float64", "engine.stack_size=3", *overrides)
    return small.run(out, *settings, source=data, model=lambda *_: make()).weights()


@pytest.mark.parametrize("method", ["fedavg", "fedgtst"])
@pytest.mark.parametrize("name", STACKABLE)
def test_a_stack_trains_like_the_plain_module(name, method, tmp_path, monkeypatch, capsys):
    options = [f"algorithm.name={method}"] + ["algorithm.xi=0.01"] * (method == "fedgtst")
    stacked = weights(tmp_path / "stacked", STACKABLE[name], *options)
    assert "in stacks of up to 3" in capsys.readouterr().out
    monkeypatch.setattr(setup, "make_runner", lambda network: PlainRunner(network, "asked"))
    assert small.distance(stacked, weights(tmp_path / "plain", STACKABLE[name], *options)) < 1e-9


@pytest.mark.parametrize("reason", UNSTACKABLE)
def test_an_unsafe_module_trains_alone_and_the_log_says_why(reason, tmp_path, capsys):
    asked_for_three = weights(tmp_path / "three", UNSTACKABLE[reason])
    log = capsys.readouterr().out
    assert "one at a time" in log and reason in log
    alone = weights(tmp_path / "one", UNSTACKABLE[reason], "engine.stack_size=1")
    assert small.same_bits(asked_for_three, alone)


def test_frozen_parameters_stay_and_are_not_sent(tmp_path):
    before, after = weights(tmp_path / "a", frozen, "rounds=0"), weights(tmp_path / "b", frozen)
    assert torch.equal(before["conv.weight"], after["conv.weight"])
    assert not torch.equal(before["head.weight"], after["head.weight"])
    # The head's 18 values and BatchNorm's 8, its 8 statistics and its counter, for 4 clients.
    assert hpcfl.load(tmp_path / "b").metrics[0]["bytes_up"] == 4 * 8 * (18 + 8 + 8 + 1)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.Dropout2d(0.5)])
def test_dropout_is_on_in_training_and_differs_between_clients(layer, tmp_path):
    seen = []

    class Watching(hpcfl.Algorithm):
        def loss(self, stack, batch):
            seen.append(stack.features(batch).detach() == 0)
            return stack.criterion(batch)

    data = small.blobs(sizes=(40, 40), shape=(1, 6, 6))
    options = {"source": data, "model": lambda *_: through(layer), "algorithm": Watching()}
    small.run(tmp_path, "rounds=1", "client.batch_size=40", **options)
    (dropped,) = seen
    assert 0.4 < dropped.float().mean() < 0.6
    assert 0.35 < (dropped[0] == dropped[1]).float().mean() < 0.65


@pytest.mark.parametrize("make", [STACKABLE["batch norm"], UNSTACKABLE["PReLU"]])
def test_bfloat16_stays_near_float32_and_saves_float32(make, tmp_path):
    options = ("algorithm.name=fedgtst", "client.lr=0.01", "client.batch_size=12")
    full = weights(tmp_path / "full", make, *options, "engine.precision=float32")
    half = weights(tmp_path / "half", make, *options, "engine.precision=bfloat16")
    assert half["head.weight"].dtype == torch.float32
    assert 0 < small.distance(full, half) < 0.02


def test_running_variances_of_unscaled_inputs_are_summed_exactly(tmp_path):
    data = small.blobs(sizes=(8, 8))
    data["x_train"] *= 1e6

    def build(shape, classes):
        return nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Linear(6, classes))

    options = ("rounds=1", "client.batch_size=full", "engine.precision=float64")
    found = small.run(tmp_path, *options, source=data, model=build).weights()["0.running_var"]
    expected = torch.tensor(data["x_train"]).double().view(2, 8, 6).var(1).mean(0)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)
