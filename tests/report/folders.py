"""Write run and sweep folders with chosen scores, in the form that `hpcfl run` gives them."""

import json

import tomli_w

from hpcfl.config.overrides import apply, leaves

BASE = {
    "rounds": 3,
    "source": {"dataset": "digits"},
    "partition": {"scheme": "classes", "clients": 10},
    "model": {"name": "lenet"},
    "algorithm": {"name": "fedavg"},
    "client": {"lr": 0.05, "schedule": "constant", "horizon": 3, "transforms": []},
    "finetune": {"lr": 0.005, "mode": "head"},
    "engine": {"threads": 1, "stack_size": 10, "device": "cpu"},
}
BETTER = {"accuracy": "higher", "balanced_accuracy": "higher", "loss": "lower"}
FEDGTST = {"algorithm.name": "fedgtst", "algorithm.xi": 1e-5, "algorithm.guide": "surrogate"}


def config(options):
    return apply(BASE, list(({"partition.seed": options.get("seed", 0)} | options).items()))


def write_run(path, seed=0, options=None, rows=None, status="finished", facts=None, **result):
    """`status=None` is a run that died."""
    path.mkdir(parents=True)
    (path / "config.toml").write_text(tomli_w.dumps(config({"seed": seed, **(options or {})})))
    record = {"format": 1, "clients": 2, "classes": [0, 1], "class_counts": [[5, 0], [2, 7]]}
    (path / "run.json").write_text(json.dumps(record | {"code": {}, "data": {}} | (facts or {})))
    lines = [json.dumps({"round": n, **row}) + "\n" for n, row in enumerate(rows or [], start=1)]
    (path / "metrics.jsonl").write_text("".join(lines))
    if status:
        usual = {"status": status, "metric": "accuracy", "better": BETTER, "warnings": []}
        (path / "result.json").write_text(json.dumps(usual | result))
    return path


def write_seeds(folder, name, options=None, **scores):
    """Each score is a list with a value for seeds 0, 1, ..."""
    for seed, values in enumerate(zip(*scores.values(), strict=True)):
        write_run(
            folder / f"{name}-{seed}", seed, options, **dict(zip(scores, values, strict=True))
        )


def write_sweep(folder, runs):
    """runs: (name, arm, options)"""
    listed = [
        {"folder": f"runs/{name}", "arm": arm, "options": own, "config": dict(leaves(config(own)))}
        for name, arm, own in runs
    ]
    folder.mkdir(exist_ok=True)
    (folder / "sweep.json").write_text(json.dumps({"format": 1, "runs": listed}))


def by_method(report, table="target_accuracy"):
    return {record["method"]: record for record in report.tables[table].records}
