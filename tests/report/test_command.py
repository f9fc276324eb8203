import csv
import statistics

import programs
import pytest

import hpcfl

SMALL = ("partition.clients=4", "finetune.epochs=1", "engine.threads=1")


@pytest.mark.slow
def test_real_runs_are_reported_without_torch(tmp_path):
    scores = {}
    for name in ("fedavg", "fedgtst"):
        options = ("rounds=2", *SMALL, f"algorithm.name={name}")
        runs = [
            hpcfl.run("demo", *options, seed=seed, out=tmp_path / f"{name}{seed}")
            for seed in range(2)
        ]
        scores[name] = [run.result["source_accuracy"] for run in runs]
    command = ("-m", "hpcfl", "report", tmp_path, "--export", tmp_path / "paper")
    done = programs.python("-X", "importtime", *command, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr[-2000:]
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported and "torch" not in imported
    assert "4 runs: 4 finished" in done.stdout and "untrained features" in done.stdout
    assert "figure-guide_norm" in (tmp_path / "report.html").read_text()
    with (tmp_path / "paper/tables/source_accuracy.csv").open() as file:
        found = {row["method"]: float(row["mean"]) for row in csv.DictReader(file)}
    assert found == pytest.approx({name: statistics.mean(s) for name, s in scores.items()})


def test_an_empty_folder_gets_one_clear_line(tmp_path):
    done = programs.hpcfl("report", tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith(f"hpcfl: {tmp_path} holds no runs;")
    assert not list(tmp_path.iterdir())
