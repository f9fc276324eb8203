"""Print the tables of docs/transfer-results.md, from the runs that are kept in `results`.

python benchmarks/papers/transfer_tables.py
"""

import functools

import pandas
from tables import RESULTS, interval, mean, table
from transfer import RULES, SEEDS, candidates

PAIRS = {
    ("mnist", "mnist-m"): "MNIST to MNIST-M",
    ("mnist", "usps"): "MNIST to USPS",
    ("mnist", "svhn"): "MNIST to SVHN",
    ("cifar10", "svhn"): "CIFAR-10 to SVHN",
}
DEPTHS = {"features": "The head's input", "features.5": "The last convolution"}
BASELINES = {"fedavg": "FedAvg", "control": "The control"}
RUNS = pandas.read_csv(RESULTS / "transfer.csv")


def runs_at(layer: str, arm: str, runs: pandas.DataFrame = RUNS) -> pandas.DataFrame:
    return runs[(runs["finetune.layer"] == layer) & (runs.arm == arm)]


def scores(runs: pandas.DataFrame, score: str = "target_accuracy") -> pandas.DataFrame:
    """In percent, with a row for each seed and a column for each pair. NaN if a run diverged."""
    pair = ["source.dataset", "target.dataset"]
    return 100 * runs.pivot(index="seed", columns=pair, values=score)[list(PAIRS)]


def cell(values: pandas.Series) -> str:
    lost = values.isna().sum()
    return f"{lost} of {len(values)} diverged" if lost else mean(values)


def ranking(layer: str) -> str:
    def first_seeds(arm: str, score: str = "target_accuracy") -> pandas.DataFrame:
        return scores(runs_at(layer, arm), score).loc[list(SEEDS)]

    def row(arm: str, setting: str, found: pandas.DataFrame) -> tuple[float, list[str]]:
        leads = {b: (found - first_seeds(b)).mean(axis=1, skipna=False) for b in BASELINES}
        complete = found.notna().all(axis=None)
        shown = [interval(leads[b]) if complete and arm != f"`{b}`" else "" for b in BASELINES]
        cells = [cell(found[pair]) for pair in PAIRS]
        return -leads["fedavg"].mean() if complete else float("inf"), [arm, setting, *cells, *shown]

    rows = [row("Untrained", "", first_seeds("fedavg", "untrained_accuracy"))]
    for arm in RUNS.arm.unique():
        (setting,) = set(runs_at(layer, arm).setting)
        option, value = setting.removeprefix("algorithm.").split("=")
        name = f"`{arm}`" + " (ours)" * (arm in RULES)
        rows.append(row(name, f"`{option}` {value}", first_seeds(arm)))
    header = ["Arm", "Setting", *PAIRS.values(), "Against FedAvg", "Against the control"]
    return table(header, *(cells for _, cells in sorted(rows)))


def gains(layer: str, arm: str, baseline: str, runs: pandas.DataFrame = RUNS) -> list[str]:
    found = scores(runs_at(layer, arm, runs)) - scores(runs_at(layer, baseline, runs))
    return [str(len(found)), *(interval(found[pair]) for pair in PAIRS)]


def search() -> str:
    rows = [
        [f"`{arm}`", depth, name, *gains(layer, arm, baseline)]
        for layer, depth in DEPTHS.items()
        for arm in candidates(layer)
        for baseline, name in BASELINES.items()
    ]
    return table(["Arm", "Features", "Against", "Seeds", *PAIRS.values()], *rows)


def decorrelation() -> str:
    runs, layer = pandas.read_csv(RESULTS / "transfer-feddecorr.csv"), "features.5"
    arms = {"FedAvg": "fedavg", "FedDecorr": "feddecorr"}
    found = {name: scores(runs_at(layer, arm, runs)) for name, arm in arms.items()}
    rows = [[name, len(own), *(cell(own[pair]) for pair in PAIRS)] for name, own in found.items()]
    difference = ["Difference", *gains(layer, "feddecorr", "fedavg", runs)]
    return table([DEPTHS[layer], "Seeds", *PAIRS.values()], *rows, difference)


TABLES = (*(functools.partial(ranking, layer) for layer in DEPTHS), search, decorrelation)

if __name__ == "__main__":
    print(*(make() for make in TABLES), sep="\n\n")
