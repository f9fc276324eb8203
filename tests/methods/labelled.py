"""Tiny texts, label sets and masks, and runs on them beside the plain loop's."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from methods import problems
from methods.loop import Loop
from methods.trials import ENGINE, TOLERANCE

import hpcfl
from hpcfl.config.assembly import assemble
from hpcfl.config.overrides import gather
from hpcfl.data.shape import SampleShape
from hpcfl.data.store import Store
from hpcfl.models import MODELS

SIZES = (6, 3, 1, 5)
TEST_SIZES = (3, 3, 2, 3)
OPTIONS = {"rounds": 2, "seed": 3, "client": {"batch_size": 2, "lr": 0.1}}


def _splits(make, tests=TEST_SIZES):
    rng, data = np.random.default_rng(5), {}
    for split, sizes in (("train", SIZES), ("test", tests)):
        owners = np.repeat(np.arange(len(sizes)), sizes)
        arrays = make(rng, owners) | {"client": owners}
        data |= {f"{name}_{split}": array for name, array in arrays.items()}
    return data


def texts(labelled=False, tests=TEST_SIZES):
    """The clients with the fewest texts have the longest."""

    def make(rng, owners):
        lengths = rng.integers(2, np.array([4, 8, 10, 6])[owners]) + 3 * (owners == 2)
        x = np.array(["".join(rng.choice([*"abcd"], length)) for length in lengths])
        return {"x": x} | ({"y": np.arange(len(x)) % 3} if labelled else {})

    return _splits(make, tests) | {"text": "x"}


def label_sets():
    """No sample has the last class."""

    def make(rng, owners):
        x = rng.normal(size=(len(owners), 5))
        return {"x": x, "y": (x[:, :4] > [0, 0.5, -0.5, 9]).astype(int)}

    return _splits(make)


def masks():
    """9 is to be ignored. Client 2 has nothing else, and nor has one image of client 0."""

    def make(rng, owners):
        x = rng.normal(size=(len(owners), 1, 4, 5))
        y = np.digitize(x[:, 0], [-0.5, 0.5])
        y[rng.random(y.shape) < np.array([0.7, 0, 1, 0.3])[owners, None, None]] = y[0] = 9
        return {"x": x, "y": y}

    return _splits(make) | {"images": True}


def tiny(name, **options):
    def build(input_shape, classes):
        return problems.fixed(MODELS[name](input_shape, classes, **options))

    return build


lstm = tiny("lstm", width=4, embedding=3)
cnn1d = tiny("cnn1d", widths=[4], kernel=3, embedding=3)
unet = tiny("unet", widths=[2, 4], norm="none")

PROBLEMS = {
    "next-token": ({"name": "next-token"}, texts, "lstm"),
    "multi-label": ({"name": "multi-label"}, label_sets, "dense"),
    "segmentation": ({"name": "segmentation", "ignore": 9}, masks, "unet"),
    "text classes": ({"name": "classification"}, functools.partial(texts, True), "cnn1d"),
}
dense = problems.dense


class InTwoSteps(hpcfl.Algorithm):
    """FedAvg, through the features of texts whose padding it has overwritten."""

    def loss(self, stack, batch):
        real = torch.arange(batch.x.shape[2]) < batch.arrays["length"][..., None]
        changed = replace(batch, arrays={**batch.arrays, "x": batch.x.where(real, 3)})
        return stack.criterion(changed, stack.head(stack.features(changed)))


def product(out, problem, *overrides, **options):
    task, data, model = PROBLEMS[problem]
    given = {"source": data(), "task": task, "model": f"{__file__}:{model}", "engine": ENGINE}
    given |= {"partition": {"scheme": "given"}}
    return hpcfl.run(OPTIONS | given, *overrides, out=out, **options)


def plain(run, problem, **options):
    """The loop, and the test data as it sees them. Only a text's tokens come from the store."""
    task, data, model = PROBLEMS[problem]
    data, store = data(), store_of(run)
    for split in ("train", "test"):
        if "text" in data:
            x = store.splits[split].take("x", np.arange(len(store.splits[split]))).astype(int)
            assert (x != store.padding).sum(1).tolist() == list(map(len, data[f"x_{split}"]))
            data[f"x_{split}"] = x
        if problem == "next-token":
            y = np.c_[x[:, 1:], np.full(len(x), store.padding)]
            data[f"y_{split}"] = np.where(y == store.padding, -100, y)
        if problem == "segmentation":
            data[f"y_{split}"] = np.where(data[f"y_{split}"] == 9, -100, data[f"y_{split}"])
    is_dense = problem in ("next-token", "segmentation")
    shape = SampleShape(data["x_train"].shape[1:], store.vocabulary, store.padding, is_dense)
    module = globals()[model](shape, store.class_count)
    return Loop(module, data, **OPTIONS | {"task": task} | options), data


def store_of(run):
    return Store(assemble(gather(run.path / "config.toml", []), {}).prepare_source())


def agree(out, problem, **options):
    run = product(out, problem, **options)
    options["client"] = OPTIONS["client"] | options.get("client", {})
    loop, data = plain(run, problem, **options)
    torch.testing.assert_close(run.weights(), loop.weights(), rtol=0, atol=TOLERANCE)
    for row, expected in zip(run.metrics, loop.rows, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)
    return run, loop, data
