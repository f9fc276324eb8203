"""Each family of models is stacked by vmap, and ends where a plain float64 loop does."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import small
import torch
from engine import families
from engine.families import DATA, FAMILIES
from methods import labelled
from methods.loop import Loop
from methods.trials import ENGINE, TOLERANCE
from programs import python

import hpcfl
from hpcfl.data.shape import SampleShape

OPTIONS = {"rounds": 2, "seed": 3, "client": {"batch_size": 4, "lr": 0.02}}
METHODS = {"fedavg": {"name": "fedavg"}, "fedgtst": {"name": "fedgtst", "xi": 0.01}}


def product(out, model, kind, *overrides, **options):
    task, data = DATA[kind]
    given = {"source": data(), "task": task, "engine": ENGINE, "partition": {"scheme": "given"}}
    model = f"{families.__file__}:{model}" if isinstance(model, str) else model
    return hpcfl.run(OPTIONS | given, *overrides, out=out, model=model, **options)


def agree(out, model, kind, **options):
    run, (task, data) = product(out, model, kind, **options), DATA[kind]
    data, store = data(), labelled.store_of(run)
    if "text" in data:
        train = store.splits["train"]
        x = data["x_train"] = train.take("x", np.arange(len(train))).astype(int)
        if kind == "tokens":
            y = np.c_[x[:, 1:], np.full(len(x), store.padding)]
            data["y_train"] = np.where(y == store.padding, -100, y)
    if kind == "masks":
        data["y_train"] = np.where(data["y_train"] == 9, -100, data["y_train"])
    facts = store.vocabulary, store.padding, kind in ("tokens", "masks")
    build = getattr(families, model) if isinstance(model, str) else model
    module = build(SampleShape(data["x_train"].shape[1:], *facts), store.class_count)
    module = families.as_in_a_plain_loop(module, store.padding)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loop = Loop(module, data, **OPTIONS | {"task": task} | options)
    torch.testing.assert_close(run.weights(), loop.weights(), rtol=0, atol=TOLERANCE)
    assert max((before[k] - t).abs().max() for k, t in loop.weights().items()) > 1e-3
    for row, expected in zip(run.metrics, loop.rows, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)
    return run


@pytest.fixture(autouse=True)
def never_one_by_one(monkeypatch):
    """Or a fault in a rule would pass, since the plain module then takes over."""
    from hpcfl.stacking.vmap.runner import VmapRunner

    def refuse(*_):
        pytest.fail("vmap failed in training")

    monkeypatch.setattr(VmapRunner, "_alone", refuse)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("model", "kind"), FAMILIES)
def test_a_family_is_stacked_and_equals_the_plain_loop(model, kind, method, tmp_path, capsys):
    run = agree(tmp_path, model, kind, algorithm=METHODS[method])
    assert run.config["engine"]["runner"] == "vmap", capsys.readouterr().out


@pytest.mark.slow
def test_each_family_has_the_same_bits_on_one_rank_and_on_three(tmp_path):
    settings = ("engine.precision=float32", "engine.stack_size=2")
    runs = [
        product(tmp_path / f"{model}-{kind}-{name}", model, kind, *settings, algorithm=method)
        for model, kind in FAMILIES
        for name, method in METHODS.items()
    ]
    replay = Path(labelled.__file__).with_name("replay.py")
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = python(replay, tmp_path / "again", *(run.path for run in runs), ranks=3, env=paths)
    assert process.returncode == 0, process.stderr
    for run in runs:
        again = hpcfl.load(tmp_path / "again" / run.path.name)
        assert again.result["ranks"] == 3 and again.config["engine"]["runner"] == "vmap"
        assert small.same_bits(run.weights(), again.weights()), run.path.name
