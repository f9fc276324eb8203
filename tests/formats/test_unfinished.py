"""Work that hpcfl 0.1.0 left unfinished is taken up, and ends where a fresh run does."""

import shutil
from pathlib import Path

import pytest
from formats.unfinished import ARMS, EXTENDED, FURTHER, PERSONAL, SWEEP
from safetensors.torch import load_file
from small import distance, files

import hpcfl
from hpcfl.report import Report

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
KEPT = HERE / "format_1_unfinished"


@pytest.fixture(autouse=True)
def moved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(KEPT, tmp_path / "moved"))
    monkeypatch.setenv(
        "HPCFL_HOME", str(shutil.copytree(HERE / "format_1/home", tmp_path / "home"))
    )


def assert_same(run, fresh):
    def numbers(table):
        return {k: v for k, v in table.items() if isinstance(v, float) and k != "seconds"}

    assert run.status == "finished"
    assert distance(run.weights(), fresh.weights()) < 1e-8
    for ours, theirs in zip(
        [run.result, *run.metrics], [fresh.result, *fresh.metrics], strict=True
    ):
        assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-8)


@pytest.mark.parametrize(("name", "config"), [("personal", PERSONAL), ("extended", EXTENDED)])
def test_a_stopped_run_goes_on(name, config):
    before = hpcfl.load(name).metrics
    run = hpcfl.run(config, out=name)
    assert len(before) == 3 and run.metrics[:3] == before
    assert_same(run, hpcfl.run(config, out="fresh"))
    assert run.config["engine"]["kernels"] == "torch"
    assert not Path(name, "previous-result.json").exists()


def test_a_fine_tuned_run_opens_and_is_finished_already():
    fresh = hpcfl.finetune(hpcfl.run(EXTENDED, rounds=2, out="parent"), **FURTHER, out="fresh")
    run = hpcfl.load("finetuned")
    assert_same(run, fresh)
    assert run.result["targets"]["again"] == pytest.approx(fresh.result["targets"]["again"])
    ours, theirs = (load_file(r.path / "finetuned-1.safetensors") for r in (run, fresh))
    assert distance(ours, theirs) < 1e-8
    hpcfl.finetune("parent", **FURTHER, out="finetuned")
    assert files(run.path) == files(KEPT / "finetuned")


def test_a_model_is_built_from_the_runs_copy_of_its_file():
    model = hpcfl.load("coded").model()
    assert distance(model.state_dict(), load_file("coded/model.safetensors")) == 0


def test_a_sweep_is_taken_up_by_the_same_command():
    def states():
        return [(row["arm"], row["state"]) for row in hpcfl.Sweep("sweep").status()]

    over = [("finished", "finished")] * 2 + [("diverged", "diverged")] * 2
    left = [("killed", "failed"), *[("stopped", "stopped")] * 2, ("unstarted", "unstarted")]
    assert states() == over + left
    assert "2 finished, 2 diverged, 1 failed, 3 not started" in str(Report("sweep"))

    rows = hpcfl.sweep(SWEEP, arms=ARMS, out="sweep").status()
    assert states() == over + [(arm, "finished") for arm, _ in left]
    assert {p.name for p in Path("sweep").glob("pretraining/*")} == {
        p.name for p in KEPT.glob("sweep/pretraining/*")
    }
    for row in rows[:4]:
        assert files(Path("sweep", row["folder"])) == files(KEPT / "sweep" / row["folder"])
    logs = [log.read_text() for log in Path("sweep").glob("*/*/output.log")]
    assert sum("resuming after round" in log for log in logs) == 2
    runs = {row["arm"]: hpcfl.load(Path("sweep", row["folder"])) for row in rows[4:]}
    assert {runs[arm].config["engine"]["kernels"] for arm in ("killed", "stopped")} == {"torch"}
    for number, row in enumerate(rows[4:]):
        arm = {key: value for key, value in ARMS[row["arm"]].items() if key != "grid"}
        rate = {"finetune.lr": row.get("finetune.lr")}
        fresh = hpcfl.run(SWEEP, out=f"fresh-{number}", **arm, **rate)
        assert_same(hpcfl.load(Path("sweep", row["folder"])), fresh)
