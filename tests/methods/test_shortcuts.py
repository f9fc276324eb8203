"""Shapes for which the engine takes a quicker route must still equal the plain loop."""

import pytest
from methods import problems
from methods.trials import agree
from torch import nn

from hpcfl.engine.steps.low_rank import LowRankLinear

pytestmark = pytest.mark.slow


def scaled(*layers):
    """With weights small enough for wide layers to train."""
    module = problems.fixed(nn.Sequential(*layers))
    for parameter in module.parameters():
        if parameter.ndim > 1:
            parameter.data *= 2 / parameter[0].numel() ** 0.5
    return module


def square(input_shape, classes):
    wide = [nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 96)]
    return scaled(*wide, nn.Tanh(), nn.Linear(96, classes))


def normed(input_shape, classes):
    wide = [nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 96, bias=False), nn.BatchNorm1d(96)]
    return scaled(*wide, nn.Tanh(), nn.Linear(96, classes))


def tokens(input_shape, classes):
    wide = [nn.Linear(5, 2 * 128), nn.Unflatten(1, (2, 128)), nn.Tanh(), nn.Linear(128, 128)]
    return scaled(*wide, nn.Flatten(), nn.Tanh(), nn.Linear(2 * 128, classes))


def repeated(input_shape, classes):
    twice = nn.Linear(64, 64)
    wide = [nn.Linear(5, 64), twice, nn.Tanh(), twice, nn.Tanh(), nn.Linear(64, 64)]
    return scaled(*wide, nn.Linear(64, classes))


@pytest.fixture
def low_rank(monkeypatch):
    """Gets an entry whenever a stack keeps a low-rank update in place of a weight."""
    calls, original = [], LowRankLinear.weighted_update

    def counting(*arguments):
        calls.append(1)
        return original(*arguments)

    monkeypatch.setattr(LowRankLinear, "weighted_update", counting)
    return calls


@pytest.mark.parametrize("model", [square, normed, tokens, repeated])
@pytest.mark.parametrize(
    "options",
    [
        {"server": {"participation": 0.7}, "engine": {"stack_size": 7}},
        {"client": {"steps": 3}, "server": {"weighting": "uniform", "optimizer": "adam"}},
        {"algorithm": {"name": "fedper"}, "loss": {"adjustment": "logit"}},
    ],
    ids=["epoch", "steps", "personal"],
)
def test_wide_linear_layers_under_plain_sgd(tmp_path, low_rank, model, options):
    agree(tmp_path, model=model, rounds=3, **options)
    assert low_rank


@pytest.mark.parametrize(
    "options",
    [
        {"client": {"weight_decay": 0.1}},
        {"algorithm": {"name": "fednova"}},
        {"algorithm": {"name": "alone"}},
        {"algorithm": {"name": "fedgtst", "xi": 0.01, "standard_share": 1.0}},
        {"client": {"transforms": [{"name": "clip", "norm": 0.2}]}},
        {"server": {"aggregator": {"name": "median"}}},
    ],
    ids=["decay", "fednova", "alone", "fedgtst", "clip", "median"],
)
def test_wide_linear_layers_where_each_clients_weights_are_needed(tmp_path, options):
    agree(tmp_path, model=square, rounds=3, **options)


@pytest.mark.parametrize(
    "algorithm", [{"name": "fedavg"}, {"name": "fedgtst", "xi": 0.01}], ids=str
)
@pytest.mark.parametrize(
    ("channels", "kernel", "padding", "groups"),
    [
        (1, 5, 0, 1),
        (3, 3, 1, 1),
        (3, 7, 3, 1),
        (6, 5, 2, 1),
        (7, 3, 0, 1),
        (4, 3, 2, 2),
        (2, 5, "same", 1),
    ],
)
def test_thin_convolutions(tmp_path, algorithm, channels, kernel, padding, groups):
    def build(input_shape, classes):
        return scaled(
            nn.Conv2d(3, channels, 3, padding=1),
            nn.Tanh(),
            nn.Conv2d(channels, 4, kernel, padding=padding, groups=groups),
            nn.Tanh(),
            nn.AdaptiveAvgPool2d(2),
            nn.Conv2d(4, 5, 3, stride=2, padding=1),  # One pixel: the kernel's rim is idle.
            nn.Flatten(),
            nn.Linear(5, classes),
        )

    data = problems.classes((3, 6, 8), sizes=(3, 9, 6))
    agree(tmp_path, model=build, data=data, algorithm=algorithm, rounds=2)
