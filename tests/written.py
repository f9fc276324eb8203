"""Modules that are written as one function, and plain gradient descent to compare runs with."""

import numpy as np
import small
import torch
import torch.nn.functional as F
from torch import nn

from hpcfl.data.inputs import Inputs
from hpcfl.data.options import InputOptions
from hpcfl.models.network import Network

EXACT = ("engine.precision=float64", "client.batch_size=full", "client.lr=0.3")


def module(forward, **layers):
    """`forward(self, x, ...)` over these layers, whose weights are always the same."""
    model = type("Written", (nn.Module,), {"forward": forward})()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return fixed(model)


def fixed(model):
    draws = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=draws) / 2
    return model


def tensor(array):
    values = torch.as_tensor(array)
    return values.double() if values.is_floating_point() else values


def descend(model, loss):
    """Two rounds in which every client takes one step on all its samples are two such steps."""
    optimizer = torch.optim.SGD(model.double().parameters(), 0.3)
    for _ in range(2):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return model


def trains_as(out, build, logits, *overrides, data=None, reference=None, **options):
    """`logits(model, x)` is what the run should train on and score."""
    data = data or small.blobs()
    run = small.run(out, *EXACT, *overrides, source=data, model=build, **options)

    def loss(model, split="train"):
        x, y = tensor(data[f"x_{split}"]), tensor(data[f"y_{split}"])
        return F.cross_entropy(logits(model, x), y)

    plain = descend(
        (reference or build)(data["x_train"].shape[1:], data["y_train"].max() + 1), loss
    )
    assert small.distance(run.weights(), plain.state_dict()) < 1e-9
    assert abs(run.result["source_loss"] - loss(plain.eval(), "test").item()) < 1e-9
    return run


def tokens(sizes=(9, 7), width=5, vocabulary=6, classes=2, seed=0, test=12):
    """Rows of token numbers, none of which is 0."""
    data, rng = small.blobs(sizes, (width,), classes, seed, test), np.random.default_rng(seed)
    return data | {k: rng.integers(1, vocabulary, data[k].shape) for k in ("x_train", "x_test")}


def text_network(build, outputs=2, dense=False):
    """Of texts of up to 20 tokens out of 7."""
    inputs = Inputs(InputOptions(), (20,), False, vocabulary=7, padding=0, dense=dense)
    return Network(lambda *_: build(), inputs, outputs, None, 0, torch.float32)
