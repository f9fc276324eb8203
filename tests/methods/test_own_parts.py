"""Things that users' algorithms, tasks and models do, and that stacking must not distort."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from methods import problems
from methods.trials import agree, distance, plain, product
from torch import nn

import hpcfl

SIZES = np.array(problems.SIZES)
STEPS = -(-SIZES // 4)


class Counting(hpcfl.Algorithm):
    def client_state(self, setup):
        return {"steps": 0.0, "seen": setup.weights.zeros()}

    def loss(self, stack, batch):
        stack.own.steps = stack.own.steps + 1
        stack.own.seen += batch.counts
        stack.log("batch", batch.counts)
        return stack.criterion(batch)

    def after_training(self, stack):
        stack.log("steps", stack.own.steps)
        stack.log("seen", stack.own.seen.flat().mean(1))


@pytest.mark.parametrize("stack_size", [1, 3, 7])
def test_state_and_logs_in_each_step_belong_to_each_client(tmp_path, stack_size):
    row = product(tmp_path, algorithm=Counting, engine={"stack_size": stack_size}).metrics[-1]
    for name, values in {"steps": 4 * STEPS, "seen": 4 * SIZES, "batch": SIZES / STEPS}.items():
        assert row[name] == pytest.approx(np.average(values, weights=SIZES))


def test_the_server_gets_means_totals_and_maxima(tmp_path):
    class Sending(hpcfl.Algorithm):
        def after_training(self, stack):
            for send in (stack.mean, stack.total, stack.maximum):
                send(send.__name__, -1e9 * stack.sizes)

        def after_round(self, server):
            for name, value in vars(server.combined).items():
                server.log(name, value / -1e9)

    row = product(tmp_path, algorithm=Sending, rounds=1).metrics[0]
    expected = [np.average(SIZES, weights=SIZES), SIZES.sum(), SIZES.min()]
    assert [row["mean"], row["total"], row["maximum"]] == pytest.approx(expected, abs=1e-9)


def test_a_client_cannot_change_the_shared_state(tmp_path):
    class Meddling(hpcfl.Algorithm):
        def shared_state(self, setup):
            return {"count": 0.0}

        def after_training(self, stack):
            stack.shared.count += 1

    with pytest.raises(hpcfl.HpcflError, match=r"Meddling changed stack.shared.*stack.mean"):
        product(tmp_path, algorithm=Meddling)


def test_a_task_gets_each_samples_own_row_of_every_array(tmp_path):
    class Renamed(hpcfl.Task):
        def outputs(self, shapes, classes):
            return shapes["goal"][0]

        def loss(self, output, samples):
            return F.cross_entropy(output, samples["goal"], reduction="none")

    data = problems.classes()
    for split in ("train", "test"):
        data[f"goal_{split}"] = np.eye(problems.CLASSES)[data[f"y_{split}"]]
        data[f"y_{split}"] = np.zeros(len(data[f"y_{split}"]))
    assert distance(product(tmp_path, data=data, task=Renamed).weights(), plain().weights()) < 1e-8


class Masked(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.register_buffer("mask", torch.full((5, 5), -torch.inf).triu(1))
        self.head = nn.Linear(5, classes)

    def forward(self, x):
        attention = (x[:, :, None] * x[:, None] + self.mask).softmax(2)
        return self.head((attention * x[:, None]).sum(2))


class WarmingUp(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.head = nn.Linear(5, classes)

    def forward(self, x):
        if self.training:
            self.calls += 1
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 3, batch_first=True), nn.Linear(3, classes)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1])


@pytest.mark.parametrize("kind", [Masked, WarmingUp, Recurrent])
def test_unusual_modules_equal_the_plain_loop(tmp_path, kind):
    def build(input_shape, classes):
        return problems.fixed(kind(input_shape, classes))

    agree(tmp_path, model=build, algorithm={"name": "fedgtst", "xi": 0.01}, rounds=2)


def test_the_head_is_the_last_layer_that_runs_and_a_personal_run_warns(tmp_path):
    class HeadFirst(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.last, self.body = nn.Linear(6, classes), nn.Linear(5, 6)

        def forward(self, x):
            return self.last(self.body(x).tanh())

    def build(input_shape, classes):
        return problems.fixed(HeadFirst(classes))

    run, start = product(tmp_path, build, algorithm="fedper"), build((5,), 4).state_dict()
    kept = {name for name, value in run.weights().items() if value.equal(start[name])}
    assert kept == {"last.weight", "last.bias"}
    (warning,) = run.result["warnings"]
    assert "client" in warning
