"""What a run reports, against scikit-learn, the plain loop and sums done by hand."""

import numpy as np
import pytest
import torch
from methods import problems
from methods.trials import agree, distance, product
from sklearn import metrics

pytestmark = pytest.mark.slow

STATISTICS = {"gradient_statistics": True}


@torch.no_grad()
def predict(model, x):
    return model.eval()(torch.tensor(x))


def calibration_error(probabilities, y):
    confidence, right = probabilities.max(1), probabilities.argmax(1) == y
    error = 0.0
    for low in range(15):
        inside = (low / 15 < confidence) & (confidence <= (low + 1) / 15)
        if inside.any():
            error += inside.mean() * abs(right[inside].mean() - confidence[inside].mean())
    return error


@pytest.mark.parametrize(
    "loss", [{}, {"adjustment": "logit"}, {"adjustment": "logit", "share_prior": True}], ids=str
)
def test_classification_scores_are_those_of_the_saved_model(tmp_path, loss):
    data = problems.classes(sizes=[90, 20, 150, 40])  # More than one chunk of test samples.
    options = {"model": problems.normed, "client": {"batch_size": 32}, "rounds": 2}
    run, loop = agree(tmp_path, data=data, loss=loss, **options)
    loop.model.load_state_dict(loop.weights())
    p, y = predict(loop.model, data["x_test"]).softmax(1).numpy(), data["y_test"]
    expected = {
        "accuracy": metrics.accuracy_score(y, p.argmax(1)),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, p.argmax(1)),
        "loss": metrics.log_loss(y, p),
        "calibration_error": calibration_error(p, y),
    }
    assert abs(expected["accuracy"] - expected["balanced_accuracy"]) > 1e-3
    for name, value in expected.items():
        assert run.metrics[-1][f"test_{name}"] == pytest.approx(value, abs=1e-8)
        assert run.result[f"source_{name}"] == pytest.approx(value, abs=1e-8)


def test_balanced_accuracy_leaves_out_a_class_without_test_samples(tmp_path):
    data = problems.classes()
    kept = data["y_test"] != 1
    data |= {name: array[kept] for name, array in data.items() if name.endswith("test")}
    run, loop = agree(tmp_path, data=data)
    guesses = predict(loop.model, data["x_test"]).argmax(1)
    recall = metrics.recall_score(data["y_test"], guesses, labels=[0, 2, 3], average="macro")
    assert run.result["source_balanced_accuracy"] == pytest.approx(recall)


def test_regression_scores(tmp_path):
    data = problems.lines()
    run, loop = agree(tmp_path, task={"name": "regression"})
    pair = data["y_test"], predict(loop.model, data["x_test"])
    assert run.result["source_loss"] == pytest.approx(metrics.mean_squared_error(*pair), abs=1e-8)
    error = metrics.mean_absolute_error(*pair)
    assert run.result["source_absolute_error"] == pytest.approx(error, abs=1e-8)


@pytest.mark.parametrize("name", ["fedavg", "fedper", "fedbn", "alone"])
@pytest.mark.parametrize("regression", [False, True])
def test_clients_scores_use_each_clients_own_model(tmp_path, name, regression):
    data = problems.classes(sizes=problems.SIZES * 2)
    options = {"model": problems.normed, "server": {"participation": 0.3}}
    if regression:
        options["task"] = {"name": "regression"}
        data |= {f"y_{split}": data[f"x_{split}"][:, :2] ** 2 for split in ("train", "test")}
    run, loop = agree(tmp_path, data=data, algorithm={"name": name}, **options)
    assert any(client.last_loss is None for client in loop.clients)  # Some never took part.
    scores = []
    for client in loop.clients:
        own = data["client_test"] == client.id
        f, y = predict(loop.model_of(client), data["x_test"][own]).numpy(), data["y_test"][own]
        scores.append(np.mean((f - y) ** 2 if regression else f.argmax(1) == y))
    worst = sorted(scores, reverse=regression)[:2]  # A tenth of 14, rounded up.
    prefix = "client_loss" if regression else "client_accuracy"
    reported = [run.result[f"{prefix}_{figure}"] for figure in ("mean", "std", "worst")]
    assert reported == pytest.approx([np.mean(scores), np.std(scores), np.mean(worst)], abs=1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"model": problems.convolutional},
        {"model": problems.mixing},
        {"model": problems.normed, "client": {"weight_decay": 0.1, "batch_size": "full"}},
        {"loss": {"adjustment": "logit"}, "algorithm": {"name": "fedprox", "mu": 0.5}},
        {"model": problems.normed, "algorithm": {"name": "fedbn"}},
    ],
    ids=["convolutions", "unstackable", "decay", "adjusted", "personal"],
)
def test_gradient_statistics_equal_the_plain_loop(tmp_path, options):
    _, loop = agree(tmp_path, evaluate=STATISTICS, server={"participation": 0.6}, **options)
    assert all(row["gradient_variance"] > 1e-3 < row["gradient_norm"] for row in loop.rows)


def test_a_measuring_pass_has_no_dropout(tmp_path):
    with_dropout, without = (
        product(tmp_path / model.__name__, model, rounds=1, evaluate=STATISTICS).metrics[0]
        for model in (problems.dropping, problems.normed)
    )
    assert with_dropout["train_loss"] != pytest.approx(without["train_loss"])
    for name in ("gradient_norm", "gradient_variance"):
        assert with_dropout[name] == pytest.approx(without[name], abs=1e-12)


@pytest.mark.parametrize("name", ["fedgtst", "fedsr", "fedbn"])
@pytest.mark.parametrize("model", [problems.dropping, problems.dropping_and_mixing])
def test_measuring_changes_no_weight(tmp_path, model, name):
    options = {
        "model": model,
        "algorithm": name,
        "client": {"transforms": ["quantise"]},
        "server": {"participation": 0.6, "sampler": "power"},
        "rounds": 3,
    }
    quiet = product(tmp_path / "quiet", evaluate={"every": 0}, **options)
    measured = product(tmp_path / "measured", evaluate=STATISTICS, **options)
    assert "test_loss" not in quiet.metrics[0] and "gradient_norm" in measured.metrics[0]
    assert distance(quiet.weights(), measured.weights()) == 0


# The model has 30 + 12 + 28 parameters, and 12 running statistics and a counter: 8 bytes each.
WEIGHTS, HEAD, NORM, BUFFERS = 70 * 8, 28 * 8, 12 * 8, 13 * 8
MODEL = WEIGHTS + BUFFERS
TOPK = {"name": "topk", "share": 0.1}


@pytest.mark.parametrize(
    ("algorithm", "transforms", "up", "down"),
    [
        ("fedavg", [], MODEL, MODEL),
        ("fedgtst", [], MODEL + 8 + 8 / 4, MODEL + 8),  # One of the four sends a second norm.
        ("scaffold", [], MODEL + WEIGHTS, MODEL + WEIGHTS),
        ("fediir", [], MODEL + HEAD, MODEL + HEAD),
        ("fednova", [], MODEL + 8, MODEL),
        ("fedsr", [], MODEL + 42 * 8, MODEL + 42 * 8),
        ("fedper", [], MODEL - HEAD, MODEL - HEAD),
        ("fedbn", [], WEIGHTS - NORM, WEIGHTS - NORM),
        ("alone", [], 0, 0),
        ("fedavg", [TOPK], 7 * (8 + 4) + BUFFERS, MODEL),
        ("fedavg", [{"name": "quantise", "bits": 4}], 35 + 4 + BUFFERS, MODEL),
        ("fedavg", [TOPK, {"name": "quantise", "bits": 4}], 4 + 7 * 4 + 4 + BUFFERS, MODEL),
    ],
)
def test_bytes_are_what_a_real_federation_would_send(tmp_path, algorithm, transforms, up, down):
    options = {"client": {"transforms": transforms}, "server": {"participation": 0.6}}
    run = product(tmp_path, problems.normed, algorithm=algorithm, rounds=2, **options)
    assert [(row["bytes_up"], row["bytes_down"]) for row in run.metrics] == [(4 * up, 4 * down)] * 2
