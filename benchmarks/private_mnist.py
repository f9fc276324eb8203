"""Accuracy under differential privacy on MNIST, and what a private class prior recovers.

python benchmarks/private_mnist.py MNIST_FOLDER runs/private
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import hpcfl
from hpcfl.privacy.accounting import Accountant

COMMON = {
    "model": {"name": "lenet"},
    "input": {"mean": 0.5, "std": 0.25},
    "evaluate": {"every": 0},
    "engine": {"threads": 1},
}
CLIENTS = {
    "rounds": 100,
    "partition": {"scheme": "dirichlet-equal", "alpha": 0.5, "clients": 2700},
    "client": {"batch_size": 10, "lr": 0.1},
    "server": {"participation": 0.1, "sampler": "poisson", "weighting": "uniform"},
}
SAMPLES = {"rounds": 10, "partition": {"clients": 10}, "client": {"batch_size": 256}}
LONG_TAIL = CLIENTS | {
    "model": {"name": "linear"},
    "partition": {"scheme": "dirichlet-equal", "alpha": 0.5, "clients": 1000, "test_share": 0.2},
    "client": {"batch_size": 10, "lr": 0.01},
}
BUDGETS, SEEDS, TUNING_SEED = (1, 2, 8), [0, 1, 2], 3
PRIOR_NOISES, DELTA = (10, 30), 1e-5


def sweep(config: dict, source: dict, arms: dict, seeds: list[int], out: Path) -> dict[str, list]:
    """Each arm's results, and the noise of a private one."""
    runs = hpcfl.sweep(
        COMMON | config, source=source, arms=arms, seeds=seeds, ranks=1, at_once=2, out=out
    )
    found = defaultdict(list)
    for row in runs.results():
        if "epsilon" in row:
            row["noise"] = hpcfl.load(out / row["folder"]).result["privacy"]["noise"]
        found[row["arm"]].append(row)
    return found


def percent(rows: list[dict], name: str) -> str:
    values = [100 * row[name] for row in rows]
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}"


def noise_of(rows: list[dict]) -> str:
    return f"noise {rows[0]['noise']}" if "noise" in rows[0] else ""


def tuned(config: dict, root: Path, settings: dict[str, list[dict]], out: Path) -> list[str]:
    """Each row tries its settings on validation data, and runs the best on other seeds."""
    source = {"dataset": "mnist", "root": root, "validation": 0.1}
    arms = {f"{row}-{n}": s for row, some in settings.items() for n, s in enumerate(some)}
    tried = sweep(config, source, arms, [TUNING_SEED], out / "tuning")
    scores = {arm: rows[0].get("source_validation_accuracy") or 0 for arm, rows in tried.items()}
    best = {
        row: max(range(len(s)), key=lambda n: scores[f"{row}-{n}"]) for row, s in settings.items()
    }
    chosen = {row: settings[row][n] for row, n in best.items()}
    found = sweep(config, source, chosen, SEEDS, out / "final")
    return [
        f"| {row} | {percent(found[row], 'source_accuracy')} | {setting} | {noise_of(found[row])} |"
        for row, setting in chosen.items()
    ]


def client_level(root: Path, out: Path) -> list[str]:
    settings = {"plain": [{"client": {"lr": lr}} for lr in (0.03, 0.1, 0.3)]}
    for epsilon in BUDGETS:
        clips = (0.1, 0.3, 1.0)
        settings[f"e{epsilon}"] = [{"privacy": {"epsilon": epsilon, "clip": c}} for c in clips]
    return tuned(CLIENTS, root, settings, out)


def sample_level(root: Path, out: Path) -> list[str]:
    settings = {"plain": [{"client": {"lr": lr}} for lr in (0.03, 0.1, 0.3)]}
    for epsilon in BUDGETS:
        privacy = {"level": "sample", "epsilon": epsilon}
        settings[f"e{epsilon}"] = [{"privacy": privacy, "client": {"lr": r}} for r in (0.3, 1, 3)]
    return tuned(SAMPLES, root, settings, out)


def long_tail(root: Path, out: Path) -> list[str]:
    """The clients' own tests are long-tailed, and the official test set is balanced."""
    logit = {"adjustment": "logit"}
    shared, arms = logit | {"share_prior": True}, {}
    for name, epsilon in [("plain", None), *((f"e{epsilon}", epsilon) for epsilon in BUDGETS)]:
        privacy = {"privacy": {"epsilon": epsilon, "clip": 0.1}} if epsilon else {}
        arms |= {f"{name}-fedavg": privacy, f"{name}-logit": privacy | {"loss": logit}}
        for noise in PRIOR_NOISES if epsilon else ("exact",):
            own = {"privacy": privacy["privacy"] | {"prior_noise": noise}} if epsilon else {}
            arms[f"{name}-prior-{noise}"] = own | {"loss": shared}
    source = {"dataset": "mnist", "root": root, "long_tail": 50}
    lines = [
        f"| {arm} | {percent(rows, 'client_accuracy_mean')} | {percent(rows, 'source_accuracy')} "
        f"| {noise_of(rows)} |"
        for arm, rows in sweep(LONG_TAIL, source, arms, SEEDS, out).items()
    ]
    for noise in PRIOR_NOISES:
        alone = Accountant(noise, DELTA).spent(rates=np.array([1.0]), counts=np.array([1]))
        lines.append(f"With noise {noise}, the prior alone has an epsilon of {alone:.4f}.")
    return lines


if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    studies = client_level, sample_level, long_tail
    tables = [[study.__name__, *study(root, out / study.__name__), ""] for study in studies]
    print("\n".join(line for table in tables for line in table))
