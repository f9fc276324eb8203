"""A part written for version 0.1.0 may use a name that its base class has gained since."""

from dataclasses import make_dataclass

import pytest
import small
import torch.nn.functional as F

import hpcfl

OF_TASKS = {"labels": "none", "dense": True, "metric_units": {"loss": "%"}, "prediction_counts": 3}


class Plain(hpcfl.Task):
    def outputs(self, shapes, classes):
        return 3

    def loss(self, output, samples):
        return F.cross_entropy(output, samples["y"].long().view(-1), reduction="none")


def same_as_plain(tmp_path, **parts):
    plain = small.run(tmp_path / "plain", task=Plain, rounds=1)
    run = small.run(tmp_path / "own", rounds=1, **parts)
    assert small.same_bits(run.weights(), plain.weights())
    assert run.record["model"] == plain.record["model"]
    assert run.result["units"] == plain.result["units"]


def test_options_of_those_names_stay_options(tmp_path):
    fields = [("first", int), *((name, object) for name in OF_TASKS), ("last", int)]
    task = make_dataclass("Own", fields, bases=(Plain,), frozen=True)
    fields = [("frozen_parameters", list), ("last", int)]
    algorithm = make_dataclass("Method", fields, bases=(hpcfl.Algorithm,), frozen=True)
    assert task(1, 2, 3, 4, 5, 6).first == 1
    same_as_plain(
        tmp_path,
        task={"name": task, "first": 1, "last": 1, **OF_TASKS},
        algorithm={"name": algorithm, "frozen_parameters": ["head.bias"], "last": 1},
    )


def test_helpers_and_constants_of_those_names_are_left_alone(tmp_path):
    class Task(Plain):
        dense, metric_units = 64, ("metres",)

        def labels(self, samples):
            pytest.fail("hpcfl called it")

        def prediction_counts(self, output):
            pytest.fail("hpcfl called it")

    class Algorithm(hpcfl.Algorithm):
        def frozen_parameters(self, stack):
            pytest.fail("hpcfl called it")

    same_as_plain(tmp_path, task=Task, algorithm=Algorithm)
