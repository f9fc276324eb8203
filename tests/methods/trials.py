"""Give the same problem and options to hpcfl and to the plain loop."""

import pytest
import torch
from methods import problems
from methods.loop import Loop

import hpcfl

ENGINE = {"precision": "float64", "threads": 1, "stack_size": 3, "device": "cpu"}
TOLERANCE = 1e-8


def _complete(options):
    client = {"batch_size": 4, "lr": 0.1} | options.get("client", {})
    return {"rounds": 4, "seed": 3, "evaluate": {"every": 0}} | options | {"client": client}


def product(out, model=problems.dense, data=None, **options):
    return hpcfl.run(
        out=out,
        source=data or problems.data_for(model, options.get("task")),
        partition={"scheme": "given"},
        model=model,
        **_complete(options | {"engine": ENGINE | options.get("engine", {})}),
    )


def plain(model=problems.dense, data=None, **options):
    data = data or problems.data_for(model, options.get("task"))
    y = data["y_train"]
    outputs = y[0].size if "task" in options else int(y.max()) + 1
    return Loop(model(data["x_train"].shape[1:], outputs), data, **_complete(options))


def distance(one, other):
    assert one.keys() == other.keys()
    return max((one[name] - other[name]).abs().max().item() for name in one)


def agree(out, **options):
    """Check weights and each round's measures against the plain loop, and return both sides."""
    run, loop = product(out, **options), plain(**options)
    torch.testing.assert_close(run.weights(), loop.weights(), rtol=0, atol=TOLERANCE)
    for row, expected in zip(run.metrics, loop.rows, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)
    return run, loop


def matters(loop, **without):
    """The case has teeth: the loop ends far from where it ends with the options `without`."""
    assert distance(loop.weights(), plain(**without).weights()) > 1e4 * TOLERANCE
