"""Time `hpcfl report` on 1,000 made-up runs of 500 rounds: python benchmarks/report.py [FOLDER]

Five methods, four rates, ten client counts and five seeds. Every round has all its metrics, and
noise, which makes figures slow to draw and hard to compress. Give a folder to keep the runs.
"""

import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tomli_w

from hpcfl.config.overrides import apply, read

ROUNDS = 500
GRID = {
    "algorithm.name": ["fedavg", "fedgtst", "fedprox", "fedsr", "scaffold"],
    "client.lr": [0.001, 0.003, 0.01, 0.03],
    "partition.clients": [10, 20, 30, 50, 100, 200, 300, 500, 1000, 2000],
    "seed": [0, 1, 2, 3, 4],
}
BETTER = {"accuracy": "higher", "balanced_accuracy": "higher", "loss": "lower"}
ACTIVITIES = ("data", "training", "waiting", "communication", "evaluation", "saving")


def write_run(path: Path, options: dict, rng: np.random.Generator) -> None:
    path.mkdir(parents=True)
    config = apply(read("demo"), [*options.items(), ("rounds", ROUNDS)])
    (path / "config.toml").write_text(tomli_w.dumps(config))
    counts = rng.integers(0, 50, (min(100, options["partition.clients"]), 10)).tolist()
    facts = {"clients": options["partition.clients"], "classes": list(range(10))}
    (path / "run.json").write_text(json.dumps({"format": 1, "class_counts": counts, **facts}))

    rounds = np.arange(1, ROUNDS + 1)
    level = 0.7 + 0.04 * GRID["algorithm.name"].index(options["algorithm.name"])
    learnt = level * (1 - np.exp(-rounds / 80))
    shapes = {"seconds": 1, "guide_norm": 9, "gradient_norm": 3, "gradient_variance": 40}
    shapes["train_loss"] = 2.3 * (1 - learnt)
    for split, name in itertools.product(("test", "validation"), BETTER):
        shapes[f"{split}_{name}"] = learnt if "accuracy" in name else 2.3 * (1 - learnt)
    columns = {k: (v * rng.normal(1, 0.03, ROUNDS)).tolist() for k, v in shapes.items()}
    steady = {"clients": 10, "bytes_up": 1789084, "bytes_down": 1789080}
    rows = (
        {"round": n + 1, **steady, **{name: values[n] for name, values in columns.items()}}
        for n in range(ROUNDS)
    )
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    result = {"status": "finished", "metric": "accuracy", "better": BETTER, "warnings": []}
    result["time"] = {name: rng.uniform(1, 100) for name in ACTIVITIES}
    for name in ("source", "target", "source_validation", "target_validation", "untrained"):
        result[f"{name}_accuracy"] = rng.normal(0.3 if name == "untrained" else level, 0.02)
    (path / "result.json").write_text(json.dumps(result))


def measure(folder: Path) -> None:
    grid = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    runs = [{"folder": f"runs/{n}", "arm": None, "options": o} for n, o in enumerate(grid)]
    if not (folder / "sweep.json").exists():
        rng = np.random.default_rng(0)
        for run in runs:
            write_run(folder / run["folder"], run["options"], rng)
        (folder / "sweep.json").write_text(json.dumps({"format": 1, "runs": runs}))

    began = time.perf_counter()
    command = [sys.executable, "-m", "hpcfl", "report", str(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds, usage = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{len(runs):,} runs of {ROUNDS} rounds")
    print(f"time         {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU)")
    print(f"peak memory  {peak / 1e6:.0f} MB")
    print(f"page         {(folder / 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
