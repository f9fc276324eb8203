"""Each example runs with the command in its docstring, and does what it says."""

import ast
import copy
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import small
import torch
import torch.nn.functional as F
from methods import problems, rules
from methods.client import Client
from methods.loop import Loop
from methods.trials import ENGINE, TOLERANCE, distance, matters, plain, product

import hpcfl

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
FILES = sorted(EXAMPLES.glob("*.py"))


def command(path):
    docstring = ast.get_docstring(ast.parse(path.read_text()))
    return shlex.split(docstring.split("\n\n")[1])


def part(name):
    return f"{EXAMPLES}/{name}"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_examples_use_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("hpcfl.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("hpcfl")
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "__init__"
            assert ast.unparse(node.value) != "hpcfl" or node.attr in hpcfl.__all__


@pytest.mark.parametrize(
    "path", [path for path in FILES if command(path)[0] == "hpcfl"], ids=lambda path: path.name
)
def test_the_command_in_each_example_learns(tmp_path, monkeypatch, path):
    monkeypatch.chdir(ROOT)
    overrides = [word for word in command(path) if "=" in word]
    run = hpcfl.run(*overrides, "rounds=4", "engine.threads=1", "evaluate.every=0", out=tmp_path)
    assert run.status == "finished"
    assert run.metrics[-1]["train_loss"] < run.metrics[0]["train_loss"]
    assert run.config["engine"]["runner"] == ("vmap" if path.name == "attention.py" else "traced")


def equal(run, loop):
    assert distance(run.weights(), loop.weights()) < TOLERANCE


def test_distil_and_its_metric(tmp_path, monkeypatch):
    def objective(loop, client, model, start):
        teacher = copy.deepcopy(model)

        def losses(x, y):
            f, goal = model(x), teacher(x).softmax(1).detach()
            return F.cross_entropy(f, y), 0.7 * F.kl_div(
                f.log_softmax(1), goal, reduction="batchmean"
            )

        return losses

    def note_drift(options, updates, shares):
        drifts.append((shares @ updates.norm(dim=1)).item())
        return shares @ updates

    run = product(tmp_path, algorithm={"name": part("algorithm.py:Distil"), "beta": 0.7})
    fedavg, drifts = plain(), []
    monkeypatch.setattr(Loop, "_objective", objective)
    monkeypatch.setattr(rules, "aggregate", note_drift)
    loop = plain()
    equal(run, loop)
    assert distance(loop.weights(), fedavg.weights()) > 1e-3
    for name, values in (("drift", drifts), ("train_loss", [r["train_loss"] for r in loop.rows])):
        assert [row[name] for row in run.metrics] == pytest.approx(values, abs=TOLERANCE)


@pytest.mark.parametrize("name", ["model.py", "attention.py"])
def test_the_models_equal_the_plain_loop_under_fedgtst(tmp_path, name):
    build = runpy.run_path(part(name))["build"]
    data, algorithm = problems.classes((1, 4, 4)), {"name": "fedgtst", "xi": 0.005}
    options = {"data": data, "rounds": 2, "client": {"lr": 0.02}}
    start = product(tmp_path / "start", part(f"{name}:build"), **options | {"rounds": 0}).weights()

    def started(input_shape, classes):
        module = build(input_shape, classes).double()
        module.load_state_dict(start)
        return module

    run = product(tmp_path / "run", part(f"{name}:build"), algorithm=algorithm, **options)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loop = plain(started, algorithm=algorithm, **options)
        matters(loop, model=started, **options)
    equal(run, loop)


def test_focal_loss_and_its_metric(tmp_path, monkeypatch):
    def focal(client, f, y):
        p = f.softmax(1)[range(len(y)), y]
        return -((1 - p) ** 2 * p.log()).mean()

    data = problems.classes()
    run = product(tmp_path, data=data, task=part("task.py:Focal"))
    monkeypatch.setattr(Client, "loss", focal)
    loop = plain()
    equal(run, loop)
    f = loop.model(torch.tensor(data["x_test"])).detach().numpy()
    above = (f > f[range(len(f)), data["y_test"]][:, None]).sum(1)
    assert run.result["metric"] == "top2"
    assert run.result["source_top2"] == pytest.approx(np.mean(above < 2))


def test_local_features(tmp_path, monkeypatch):
    run = product(tmp_path, algorithm=part("personal.py:LocalFeatures"))
    monkeypatch.setattr(Loop, "_personal_names", lambda loop: {"0.weight", "0.bias"})
    equal(run, plain())


def test_longest_wait_gives_every_client_a_turn(tmp_path):
    """One client a round, known by its size."""

    class Sizes(hpcfl.Algorithm):
        def after_training(self, stack):
            stack.log("size", stack.sizes)

    server = {"participation": 0.1, "sampler": part("sampler.py:LongestWait")}
    product(tmp_path, algorithm=Sizes, server=server, rounds=4)
    run = product(tmp_path, algorithm=Sizes, server=server, rounds=14)  # The state is restored.
    sizes = [row["size"] for row in run.metrics]
    assert sorted(sizes[:7]) == sorted(problems.SIZES)
    assert sizes[7:] == sizes[:7]


def test_signs_and_their_bytes(tmp_path, monkeypatch):
    def signs(options, update, client, seed, population):
        whole = update + client.residual
        sent = whole.sign() * whole.abs().mean()
        client.residual = whole - sent
        return sent

    client = {"transforms": [part("transform.py:Signs")]}
    run = product(tmp_path, client=client)
    monkeypatch.setattr(rules, "transform", signs)
    equal(run, plain(client=client))
    assert run.metrics[0]["bytes_up"] == 7 * (64 // 8 + 4)


def test_krum(tmp_path, monkeypatch):
    def krum(options, updates, shares):
        def score(update):
            return sum(sorted((update - other).square().sum() for other in updates)[:4])

        return min(updates, key=score)  # Itself, and 7 - 2 - 2 neighbours.

    run = product(
        tmp_path, server={"aggregator": {"name": part("aggregator.py:Krum"), "faulty": 2}}
    )
    monkeypatch.setattr(rules, "aggregate", krum)
    equal(run, plain())


def test_from_python_finds_the_coefficients(tmp_path):
    runpy.run_path(part("from_python.py"))["main"](tmp_path)
    coefficients = hpcfl.load(tmp_path).weights()["weight"][0]
    assert coefficients.tolist() == pytest.approx([2, -1, 0.5], abs=0.04)


def test_the_mnist_script_prints_every_figure(tmp_path, real_data, capsys):
    script = runpy.run_path(part("robust_and_personal.py"))
    script["COMMON"].update(rounds=1, model={"name": "mlp", "hidden": [8]}, engine=ENGINE)
    script["main"](real_data / "mnist", tmp_path)
    table = [line.split() for line in capsys.readouterr().out.splitlines()[-8:]]
    median = hpcfl.load(tmp_path / "median-faulty").result["source_accuracy"]
    fedper = hpcfl.load(tmp_path / "fedper").result["client_accuracy_mean"]
    assert table[2][::2] == ["median", f"{median:.1%}"]
    assert table[6][:2] == ["fedper", f"{fedper:.1%}"]


def test_of_fedgtsts_readings_only_the_built_in_one_is_the_built_in_method(tmp_path):
    def run(reading=None, xi=0.1, share=0.0):
        own = {"name": part("fedgtst_readings.py:FedGTST"), "reading": reading}
        algorithm = (own if reading else {"name": "fedgtst"}) | {"xi": xi, "standard_share": share}
        out = tmp_path / f"{reading}-{xi}-{share}"
        return small.run(out, "engine.precision=float64", "rounds=3", algorithm=algorithm)

    ours = run().weights()
    assert small.distance(run(share=0.5).weights(), run("built-in", share=0.5).weights()) < 1e-12
    for reading in ("norms-at-start", "penalty-in-norm", "first-guide-zero"):
        assert small.distance(ours, run(reading).weights()) > 1e-6
    at_start = {"name": "fedgtst", "xi": 0.1, "norms": "global"}
    built_in = small.run(
        tmp_path / "at", "engine.precision=float64", "rounds=3", algorithm=at_start
    )
    assert small.distance(built_in.weights(), run("norms-at-start").weights()) < 1e-12
    plain_guide, guide = (run(r, xi=0).metrics[-1]["guide_norm"] for r in (None, "penalty-in-norm"))
    assert guide == pytest.approx(plain_guide)


def flat_images(input_shape, classes):
    layers = (
        torch.nn.Flatten(),
        torch.nn.Linear(512, 5),
        torch.nn.Tanh(),
        torch.nn.Linear(5, classes),
    )
    return problems.fixed(torch.nn.Sequential(*layers))


@pytest.mark.parametrize(
    ("rule", "options", "sign", "strength"),
    [("Negatives", {"share": 1}, -1, 0), ("Reconstruction", {"strength": 2}, 1, 2)],
)
def test_the_rules_for_transfer_follow_their_formulas(tmp_path, rule, options, sign, strength):
    """One client and one batch, so a round is a step of gradient descent."""
    data = problems.classes((2, 16, 16), sizes=(6,))
    algorithm = {"name": part(f"transfer_rules.py:{rule}"), **options}
    client = {"lr": 0.1, "batch_size": 6, "epochs": 1}
    run = product(tmp_path, flat_images, data, algorithm=algorithm, client=client, rounds=3)

    x, y = sign * torch.tensor(data["x_train"]), torch.tensor(data["y_train"])
    model, decoder = flat_images(None, 4), torch.nn.Linear(5, 64).double().requires_grad_()
    for parameter in decoder.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD([*model.parameters(), *decoder.parameters()], 0.1)
    small = x.reshape(6, 2, 8, 2, 8, 2).mean((1, 3, 5)).flatten(1)
    for _ in range(3):
        optimizer.zero_grad()
        penalty = F.mse_loss(decoder(model[:3](x)), small)
        (F.cross_entropy(model(x), y) + strength * penalty).backward()
        optimizer.step()
    assert distance(run.weights(), model.state_dict()) < TOLERANCE


def test_dropping_all_features_trains_only_the_heads_bias(tmp_path):
    run = product(
        tmp_path, algorithm={"name": part("transfer_rules.py:FeatureDropout"), "share": 1}
    )
    start = problems.dense((5,), 4).state_dict()
    moved = [name for name, w in run.weights().items() if (w - start[name]).abs().max() > TOLERANCE]
    assert moved == list(start)[-1:]
