"""Batches, scores and robust rules that are worked out in pieces equal those worked out whole."""

import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import small
import torch
import torch.nn.functional as F
from methods import problems
from methods.test_shortcuts import square
from methods.trials import agree, plain, product
from safetensors.torch import load_file
from sklearn import metrics
from torch import nn

from hpcfl.engine import batch_order, client_evaluation, evaluation
from hpcfl.engine.steps import low_rank
from hpcfl.parts.aggregators import Median, TrimmedMean
from hpcfl.parts.tasks import Classification

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("places", [1, 25, 70])
@pytest.mark.parametrize("client", [{"epochs": 3}, {"steps": 11}, {"batch_size": "full"}], ids=str)
def test_batches_do_not_depend_on_the_window(places, client, tmp_path, monkeypatch):
    images = problems.classes((1, 8, 8)) | {"images": True}
    options = {"source": images, "input": {"crop": 1, "flip": True}, "client": client}
    whole = small.run(tmp_path / "whole", **options).weights()
    monkeypatch.setattr(batch_order, "_PLACES", places)
    assert small.same_bits(whole, small.run(tmp_path / "windows", **options).weights())
    agree(tmp_path / "loop", client=client, evaluate={"every": 1, "gradient_statistics": True})


def test_one_large_client_does_not_widen_the_order_of_the_small_ones():
    sizes = np.array([2_000_000] + [2] * 255)
    widths = np.minimum(sizes, 1024)
    order = batch_order.BatchOrder(sizes.cumsum() - sizes, sizes, widths, -(-sizes // widths))
    windows = list(order.windows())
    assert sum(window.rows.size for window in windows) < 1.2 * sizes.sum()
    real = [w.rows[np.arange(1024) < w.counts[..., None]] for w in windows]
    assert np.array_equal(np.sort(np.concatenate(real)), np.arange(sizes.sum()))
    assert order.padded_samples() == 2_000_000 and np.array_equal(order.samples, sizes)


def test_low_rank_updates_of_very_unequal_clients(tmp_path, monkeypatch):
    sparse, zeros = [], low_rank.sparse_zeros
    monkeypatch.setattr(low_rank, "sparse_zeros", lambda *given: sparse.append(1) or zeros(*given))
    data = problems.classes(sizes=[26, 7] + [2] * 14)
    agree(tmp_path, model=square, data=data, engine={"stack_size": 16})
    assert sparse


def test_a_source_and_a_target_are_scored_in_pieces(tmp_path, monkeypatch):
    seen = []

    @dataclass(frozen=True)
    class Watched(Classification):
        def metrics(self, output, samples):
            seen.append(output.numel())
            return super().metrics(output, samples)

    monkeypatch.setattr(evaluation, "_OUTPUTS", 21)
    monkeypatch.setattr(evaluation, "_CHUNKS_A_TURN", 2)
    source, target = small.blobs(), small.blobs(seed=1, test=45)
    run = small.run(tmp_path, source=source, target=target, task=Watched(), finetune={"epochs": 1})
    assert max(seen) == 21
    model = run.model().eval()
    for name, data in (("source", source), ("target", target)):
        if name == "target":
            head = load_file(run.path / "finetuned-0.safetensors")
            model.load_state_dict(model.state_dict() | head)
        p, y = model(torch.tensor(data["x_test"])).detach().double().softmax(1), data["y_test"]
        assert run.result[f"{name}_loss"] == pytest.approx(metrics.log_loss(y, p), rel=1e-6)
        balanced = metrics.balanced_accuracy_score(y, p.argmax(1))
        assert run.result[f"{name}_balanced_accuracy"] == pytest.approx(balanced)


@dataclass(frozen=True)
class RootLoss(Classification):
    """Its main metric is no plain mean, and shows any change of the outputs."""

    branches: bool = False
    better: ClassVar = {"root": "lower"}
    metric_units: ClassVar = {}

    def summarise(self, means):
        return {"root": float(means["loss"]) ** 0.5 if self.branches else means["loss"].sqrt()}


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


MIDDLES = {
    "running statistics": lambda: nn.BatchNorm1d(4),
    "statistics of the batch": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "not stackable": lambda: nn.Sequential(nn.BatchNorm1d(4), Centred()),
}


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize("method", ["fedavg", "fedper", "fedbn"])
@pytest.mark.parametrize("middle", MIDDLES)
def test_clients_in_stacks_are_scored_as_each_alone(
    middle, method, branches, tmp_path, monkeypatch
):
    def model(shape, classes):
        layers = nn.Linear(5, 4), MIDDLES[middle](), nn.Tanh(), nn.Linear(4, classes)
        return problems.fixed(nn.Sequential(*layers))

    monkeypatch.setattr(client_evaluation, "_ROWS", 9)
    monkeypatch.setattr(client_evaluation, "_STACKS_A_VISIT", 2)
    data, tests = problems.classes(sizes=[8] * 12), [3, 2, 3, 0, 3, 4, 2, 3, 3, 4, 0, 2]
    data["client_test"] = np.repeat(np.arange(12), tests)
    data |= {f"{name}_test": data[f"{name}_train"][: sum(tests)] for name in "xy"}
    options = {"model": model, "data": data, "algorithm": {"name": method}, "rounds": 2}
    options["server"] = {"participation": 0.5}
    run, loop = product(tmp_path, task=RootLoss(branches), **options), plain(**options)
    roots = []
    for client in (client for client in loop.clients if tests[client.id]):
        own = data["client_test"] == client.id
        output = loop.model_of(client).eval()(torch.tensor(data["x_test"][own]))
        roots.append(F.cross_entropy(output, torch.tensor(data["y_test"][own])).sqrt().item())
    found = [run.result[f"client_root_{name}"] for name in ("mean", "std", "worst")]
    assert found == pytest.approx([np.mean(roots), np.std(roots), max(roots)], abs=1e-8)


@dataclass(frozen=True)
class Peak(Classification):
    """Its main metric looks at all the samples of a call. It also writes to its arguments."""

    branches: bool = False
    better: ClassVar = {"peak": "lower"}
    metric_units: ClassVar = {}

    def metrics(self, output, samples):
        peak = samples["x"].add_(1).max()
        return {"peak": torch.ones(len(output)) * (float(peak) if self.branches else peak)}

    def summarise(self, means):
        peak = means["peak"].sub_(1)
        return {"peak": float(peak) if self.branches else peak}


@pytest.mark.parametrize("branches", [False, True])
def test_a_task_sees_the_samples_of_one_client_at_a_time(branches, tmp_path):
    data = small.blobs(test=12) | {"client_test": np.repeat(np.arange(4), 3)}
    peaks = data["x_test"].reshape(4, -1).max(1)
    result = small.run(tmp_path, source=data, task=Peak(branches)).result
    found = [result[f"client_peak_{name}"] for name in ("mean", "std")]
    assert found == pytest.approx([peaks.mean(), peaks.std()], abs=1e-6)


def test_a_module_that_keeps_its_activations_is_fine_tuned_after_clients_are_scored(tmp_path):
    class Keeping(nn.Sequential):
        def forward(self, x):
            self.features = self[0](x)
            return self[1](self.features)

    def loss(kind):
        options = {"source": small.blobs([8] * 4), "target": small.blobs(seed=1)}
        options["model"] = lambda *_: kind(nn.Linear(6, 5), nn.Linear(5, 3))
        settings = "partition.test_share=0.25", "finetune.mode=full", "finetune.epochs=1"
        return small.run(tmp_path / kind.__name__, *settings, **options).result["target_loss"]

    assert loss(Keeping) == loss(nn.Sequential)


def test_clients_of_one_size_share_a_call_of_the_module(tmp_path):
    calls = []

    class Counting(nn.Sequential):
        def forward(self, x):
            calls.append(1)
            return super().forward(x)

    def count(clients):
        calls.clear()
        options = {"source": small.blobs([8] * clients), "algorithm": "fedbn"}
        options["model"] = lambda *_: Counting(nn.BatchNorm1d(6), nn.Linear(6, 3))
        small.run(tmp_path / str(clients), "partition.test_share=0.25", **options)
        return len(calls)

    assert count(40) == count(4)


@pytest.mark.parametrize("cohort", [1, 2, 7, 300])
@pytest.mark.parametrize("width", [1, 33])
def test_the_robust_rules_equal_numpys_and_leave_their_input(cohort, width):
    values = np.random.default_rng(cohort).integers(-20, 20, (cohort, width)).astype(np.float32)
    updates, weights, cut = torch.tensor(values), torch.ones(cohort) / cohort, cohort // 5
    assert np.array_equal(Median().combine(updates, weights), np.median(values, 0))
    kept = np.sort(values, 0)[cut : cohort - cut]
    assert np.allclose(TrimmedMean(0.2).combine(updates, weights), kept.mean(0), atol=1e-6)
    assert np.array_equal(updates, values)


def test_a_rules_time_is_not_booked_as_communication(tmp_path, monkeypatch):
    now = [0.0]

    @dataclass(frozen=True)
    class Slow(Median):
        def combine(self, updates, weights):
            now[0] += 100
            return super().combine(updates, weights)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    seconds = small.run(tmp_path, server={"aggregator": Slow()}).result["time"]
    assert (seconds["training"], seconds["communication"]) == (200, 0)
