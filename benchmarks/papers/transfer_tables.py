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
RUNS = pandas.read_csv(RESULTS / "transfer.csv")


def runs_at(layer: str, arm: str) -> pandas.DataFrame:
    return RUNS[(RUNS["finetune.layer"] == layer) & (RUNS.arm == arm)]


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
        lead = (found - first_seeds("fedavg")).mean(axis=1, skipna=False)
        complete = lead.notna().all()
        shown = interval(lead) if complete and arm != "`fedavg`" else ""
        cells = [cell(found[pair]) for pair in PAIRS]
        return -lead.mean() if complete else float("inf"), [arm, setting, *cells, shown]

    rows = [row("Untrained", "", first_seeds("fedavg", "untrained_accuracy"))]
    for arm in RUNS.arm.unique():
        (setting,) = set(runs_at(layer, arm).setting)
        option, value = setting.removeprefix("algorithm.").split("=")
        name = f"`{arm}`" + " (ours)" * (arm in RULES)
        rows.append(row(name, f"`{option}` {value}", first_seeds(arm)))
    header = ["Arm", "Setting", *PAIRS.values(), "Against FedAvg"]
    return table(header, *(cells for _, cells in sorted(rows)))


def leads(layer: str, arm: str) -> list[str]:
    found = scores(runs_at(layer, arm)) - scores(runs_at(layer, "fedavg"))
    return [str(len(found)), *(interval(found[pair]) for pair in PAIRS)]


def search() -> str:
    rows = [
        [f"`{arm}`", depth, *leads(layer, arm)]
        for layer, depth in DEPTHS.items()
        for arm in candidates(layer)
    ]
    return table(["Arm", "Features", "Seeds", *PAIRS.values()], *rows)


TABLES = (*(functools.partial(ranking, layer) for layer in DEPTHS), search)

if __name__ == "__main__":
    print(*(make() for make in TABLES), sep="\n\n")
