"""The papers' recipes, on small stand-ins for their data sets."""

import re
import runpy
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from data.stores import noise, picture, write
from marks import thorough
from typer.testing import CliRunner

import hpcfl
from hpcfl.cli import app
from hpcfl.config.assembly import assemble
from hpcfl.data.store import Store
from hpcfl.report import Report
from hpcfl.sweeps.grid import Grid

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]
RUNS = {
    "demo": 1,
    "mnist-to-mnistm": 1,
    "heart-disease": 1,
    "shakespeare": 1,
    "banking77-lora": 1,
    "mcmahan": 1,
    "niid-bench": 1,
    "pfl-cifar10": 2,
    "flamby-heart": 2 * 5,
    "fedgtst-reduced": 5 * 3 * 3 * 2,  # methods, settings, seeds, heads
    "fedgtst-paper": 6 * 3 * 3 * 2 * (2 * 2 * 3 * 2),  # ...and pairs, models, clients, partitions
    "fedgtst-domainnet": 6 * 3 * 3 * 2 * 6,
    "transfer-bench": 23 * 9 * 5 * 2 * 4,  # methods, settings, seeds, depths, pairs
    "transfer-reduced": 23 * 3 * 3 * 2 * 4,
    "logit-reduced": 3 * (2 * (5 + 1 + 2 + 1 + 1 + 2) + 3),
    "logit-poster": 5 * (2 * (5 + 2 + 4 + 2 + 1 + 1) + 3),
}
ONE_ROUND = ("rounds=1", "seed=0", "engine.threads=1")
QUICK_TRANSFER = ("finetune.optimizer=adam", "finetune.epochs=1", "finetune.floor=false")
PUBLISHED = (
    *("fedavg:client.lr=0.01", "scaffold:client.lr=0.01", "fedsr:algorithm.l2r=0.01"),
    *("fediir:algorithm.gamma=1e-3", "fedgtst:algorithm.xi=1e-3"),
    "fedgtst-standard:algorithm.xi=1e-3",
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    for seed, (name, count, shape) in enumerate(
        [
            ("mnist", 300, (1, 28, 28)),
            ("mnist-m", 50, (3, 32, 32)),
            ("cifar10", 300, (3, 32, 32)),
            ("svhn", 50, (3, 32, 32)),
            ("large/cifar10", 3000, (3, 32, 32)),
        ]
    ):
        x, y = noise(count + 10, *shape, seed=seed), np.arange(count + 10) % 10
        path = folder / f"{name if '/' in name else f'small/{name}'}.npz"
        path.parent.mkdir(exist_ok=True)
        np.savez(path, x_train=x[10:], y_train=y[10:], x_test=x[:10], y_test=y[:10])
    for seed, domain in enumerate(DOMAINS):
        for split, count in (("train", 20), ("test", 2)):
            images = noise(count, 8, 8, 3, seed=seed + count)
            files = {f"{domain}/{split}{n}.png": picture(image) for n, image in enumerate(images)}
            lines = "\n".join(f"{name} {n % 2}" for n, name in enumerate(files))
            write(folder / "domainnet", files | {f"{domain}_{split}.txt": lines})
    return folder


def finished(recipe, *overrides, out, **options):
    rows = hpcfl.sweep(recipe, *ONE_ROUND, *overrides, out=out, **options).results()
    assert {row["state"] for row in rows} == {"finished"}
    return rows


def test_every_recipe_is_counted():
    assert {path.stem for path in ROOT.glob("hpcfl/recipes/*.toml")} == set(RUNS)


@pytest.mark.parametrize("recipe", [thorough(r) if r == "transfer-bench" else r for r in RUNS])
def test_every_run_of_a_recipe_is_valid_and_sets_no_idle_option(recipe):
    points = Grid(recipe, [], {}, {}).points()
    assert len(points) == RUNS[recipe]
    for point in (point for point in points if not point.swept.get("seed")):
        assert assemble(point.settings, {}).config.idle_options() == []


def test_a_papers_recipe_can_still_fine_tune_all_layers():
    points = Grid("fedgtst-reduced", ["finetune.mode=full"], {}, {}).points()
    heads = [assemble(point.settings, {}).config.finetune.optimizer for point in points]
    assert heads == ["adam"] * 45


@pytest.mark.parametrize("recipe", ["transfer-bench", "transfer-reduced"])
def test_the_benchmark_tunes_every_method_with_one_global_model_equally(recipe):
    row = re.search(r"\| One global model \| (.*); centralised", (ROOT / "README.md").read_text())
    listed = {name.lower().replace("-", "") for name in row[1].split(", ")} - {"ffalora"}
    points = Grid(recipe, ["seed=0", "source=mnist", "target=usps"], {}, {}).points()
    assert len(set(Counter(point.arm for point in points).values())) == 1
    found = {point.settings.get("algorithm", {}).get("name", "fedavg") for point in points}
    assert found == listed | {"centralised"}


@pytest.mark.thorough
def test_the_benchmark_runs_a_round_and_has_a_column_for_each_depth(data, tmp_path):
    roots = [f"{place}.root={data}/small" for place in ("source", "target")]
    small = ("source=mnist", "target=svhn", "partition.clients=10", "client.steps=1")
    rows = finished("transfer-reduced", *roots, *small, out=tmp_path)
    assert len(rows) == 23 * 3 * 2
    records = Report(tmp_path).tables["target_accuracy"].records
    assert len({(r["method"], r["finetune.layer"]) for r in records}) == len(records) == 24 * 2


@pytest.mark.parametrize(
    ("overrides", "only", "runs"),
    [
        ("model=lenet partition.clients=10 partition.scheme=classes", [], 2 * 6),
        ("model=lenet partition.clients=50,100", ["fedavg"], 2 * 2 * 2),
        pytest.param(
            "model=resnet18 partition.clients=10 partition.scheme=dirichlet "
            "source=cifar10 target=svhn client.batch_size=128",
            ["fedgtst"],
            1,
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_the_fedgtst_paper_runs_a_round(data, tmp_path, overrides, only, runs):
    roots = [f"{place}.root={data}/small" for place in ("source", "target")]
    settings = (*roots, *QUICK_TRANSFER, *PUBLISHED, *overrides.split())
    rows = finished("fedgtst-paper", *settings, out=tmp_path, only=only)
    assert [row["target_validation_accuracy"] is not None for row in rows] == [True] * runs


@pytest.mark.thorough
def test_domainnet_runs_a_round_with_a_client_for_each_other_domain(data, tmp_path):
    settings = (f"source={data}/domainnet", "partition.leave_out=sketch", *QUICK_TRANSFER)
    finished("fedgtst-domainnet", *settings, *PUBLISHED, out=tmp_path, only=["fedavg"])
    (run,) = map(hpcfl.load, (tmp_path / "runs").iterdir())
    assert run.metrics[0]["clients"] == 5
    assert run.result["target_validation_accuracy"] is not None


@pytest.mark.thorough
def test_the_poster_runs_a_round(data, tmp_path):
    settings = (f"source.root={data}/large", "client.steps=1", "client.batch_size=2")
    shorter = (
        "steps:rounds=1",
        "model:model=linear,lenet",
        "participation:server.participation=.2",
    )
    rows = finished("logit-poster", *settings, *shorter, out=tmp_path)
    assert len({row["folder"] for row in rows}) == 2 * (1 + 2 + 1 + 1) + 3


@pytest.mark.parametrize(
    ("script", "recipe", "overrides", "stores"),
    [
        (
            "fedgtst.py --root {0}/small --seeds 1 --clients 10",
            "fedgtst-paper",
            "source.root={0}/small target.root={0}/small partition.clients=10",
            2 * 2 + 2,
        ),
        ("domainnet.py {0}/domainnet", "fedgtst-domainnet", "source={0}/domainnet", 12),
        (
            "logit_adjustment.py --root {0}/large --seeds 1",
            "logit-poster",
            "source.root={0}/large",
            2,
        ),
    ],
)
def test_each_script_builds_the_stores_of_its_recipe(
    data, monkeypatch, capsys, script, recipe, overrides, stores
):
    name, *arguments = script.format(data).split()
    monkeypatch.setattr("sys.argv", [name, *arguments])
    runpy.run_path(str(ROOT / "data_prep" / name))
    built = {line.split()[-1] for line in capsys.readouterr().out.splitlines()}
    grid = Grid(recipe, ["seed=1", *overrides.format(data).split()], {}, {})
    points = grid.points([] if "logit" in recipe else ["fedavg"])
    wanted = {
        str(p) for point in points for p in assemble(point.settings, {}).prepare_stores().values()
    }
    assert built == wanted
    assert len(built) == stores


def test_flamby_heart_has_flambys_patients_in_each_hospital(real_data):
    grid = Grid("flamby-heart", ["seed=0", f"source={real_data}/heart-disease"], {}, {})
    (point,) = grid.points(["fedavg"])
    splits = Store(assemble(point.settings, {}).prepare_source()).splits
    assert (splits["train"].sizes + splits["client_test"].sizes).tolist() == [303, 261, 46, 130]
    assert len(splits["test"]) == round(0.34 * 740)


@pytest.mark.parametrize(
    ("name", "script"), [("results.md", "tables.py"), ("transfer-results.md", "transfer_tables.py")]
)
def test_the_results_pages_have_the_tables_of_the_runs_that_are_kept(name, script):
    page = (ROOT / "docs" / name).read_text()
    printed = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/papers" / script], text=True
    )
    for table in printed.split("\n\n"):
        assert table.startswith("| ") and table in page


def test_the_results_page_has_the_gaussians_two_classifiers():
    _, scores = runpy.run_path(str(ROOT / "benchmarks/papers/gaussians.py"))["problem"]()
    page = (ROOT / "docs/results.md").read_text()
    assert all(f"scores {100 * score:.1f}" in page for score in scores.values())


@pytest.mark.parametrize("name", ["results.md", "outside.md"])
def test_the_sweeps_of_the_results_pages_are_valid(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs" / name).read_text().replace("\\\n", "")
    page = page.replace("source=gaussians.npz", "source=digits")
    commands = [
        shlex.split(line, comments=True) for line in re.findall("(?m)^hpcfl sweep .*", page)
    ]
    assert commands
    for _, *words in commands:
        words[words.index("--out") + 1] = str(tmp_path)
        result = CliRunner().invoke(app, [*words, "--dry-run"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
