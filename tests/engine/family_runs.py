"""Give a model of one of the families to hpcfl and to the plain loop."""

import numpy as np
import pytest
import torch
from engine import families
from engine.families import DATA
from methods.loop import Loop
from methods.trials import ENGINE, TOLERANCE

import hpcfl
from hpcfl.config.assembly import assemble
from hpcfl.config.overrides import gather
from hpcfl.data.shape import SampleShape
from hpcfl.data.store import Store

OPTIONS = {"rounds": 2, "seed": 3, "client": {"batch_size": 4, "lr": 0.02}}


def product(out, model, kind, *overrides, **options):
    task, data = DATA[kind]
    given = {"source": data(), "task": task, "engine": ENGINE, "partition": {"scheme": "given"}}
    model = f"{families.__file__}:{model}" if isinstance(model, str) else model
    return hpcfl.run(OPTIONS | given, *overrides, out=out, model=model, **options)


def agree(out, model, kind, *overrides, **options):
    run, (task, data) = product(out, model, kind, *overrides, **options), DATA[kind]
    config = gather(run.path / "config.toml", ["model=mlp"])
    data, store = data(), Store(assemble(config, {}).prepare_source())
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
    if run.config["algorithm"]["name"] != "alone":  # There only the clients' own models move.
        assert max((before[k] - t).abs().max() for k, t in loop.weights().items()) > 1e-3
    for row, expected in zip(run.metrics, loop.rows, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)
    return run
