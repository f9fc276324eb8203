"""Run the reduced transfer benchmark in two stages, with the rules of examples/transfer_rules.py.

python benchmarks/papers/transfer.py choose OUT [OVERRIDE...]
python benchmarks/papers/keep.py transfer-choice OUT
python benchmarks/papers/transfer.py confirm OUT2 [OVERRIDE...]
python benchmarks/papers/keep.py transfer OUT2
python benchmarks/papers/transfer.py feddecorr OUT3 [OVERRIDE...]
python benchmarks/papers/keep.py transfer-feddecorr OUT3

`choose` tries every setting on one pair and one seed. `confirm` reads its kept runs, and takes
each method's best setting at each depth to fresh seeds on all four pairs. Its arm `control` is
FedAvg at the rate that most other arms keep. `feddecorr` compares FedDecorr with FedAvg in
another set-up: that of `fedgtst-reduced`, with Adam and 2 classes a client.
"""

import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

import pandas
from tables import RESULTS

import hpcfl

RECIPE = "transfer-reduced"
RULES = {
    "dropout": ("FeatureDropout", "algorithm.share", "0.1,0.3,0.5"),
    "reconstruction": ("Reconstruction", "algorithm.strength", "0.3,1,3"),
    "negatives": ("Negatives", "algorithm.share", "0.03,0.1,0.5"),
}
SEEDS, FURTHER_SEEDS = range(3), range(3, 8)
CONTROL = "control:client.lr=0.1"


def tuned_options() -> dict[str, str]:
    """The one option that each arm varies."""
    recipe = Path(hpcfl.__file__).parent / "recipes" / f"{RECIPE}.toml"
    arms = tomllib.loads(recipe.read_text())["sweep"]["arms"]
    built_in = {arm: pandas.json_normalize(table["grid"]).columns[0] for arm, table in arms.items()}
    ours = {arm: option for arm, (_, option, _) in RULES.items()}
    return built_in | ours | {"control": "client.lr"}


def chosen() -> pandas.DataFrame:
    """By depth and arm: the run with the best validation score."""
    runs = pandas.read_csv(RESULTS / "transfer-choice.csv")
    ranked = runs.sort_values("target_validation_accuracy", ascending=False, kind="stable")
    return ranked.groupby(["finetune.layer", "arm"], sort=False).head(1)


def candidates(layer: str) -> list[str]:
    """The federated arms that get further seeds: the best, and the best that is built in."""
    arms = chosen().query("`finetune.layer` == @layer and arm != 'centralised'").arm
    return list(dict.fromkeys([arms.iloc[0], next(arm for arm in arms if arm not in RULES)]))


def sweep(out: str, *overrides: str, seeds: Sequence[int], only: Sequence[str] = ()) -> None:
    file = Path(__file__).parents[2] / "examples" / "transfer_rules.py"
    rules = [f"{arm}:algorithm={file}:{name}" for arm, (name, *_) in RULES.items()]
    hpcfl.sweep(RECIPE, *rules, *overrides, seeds=list(seeds), only=only, out=out)


def choose(out: str, *overrides: str) -> None:
    grids = [f"{arm}:{option}={values}" for arm, (_, option, values) in RULES.items()]
    pair = "source=mnist", "target=mnist-m"
    sweep(out, *grids, *pair, "finetune.floor=false", *overrides, seeds=[100])


def confirm(out: str, *overrides: str) -> None:
    for layer, runs in chosen().groupby("finetune.layer"):
        settings = [f"finetune.layer={layer}", *(runs.arm + ":" + runs.setting), CONTROL]
        sweep(out, *settings, *overrides, seeds=SEEDS)
        further = ["fedavg", "control", *candidates(layer)]
        sweep(out, *settings, *overrides, seeds=FURTHER_SEEDS, only=further)


def feddecorr(out: str, *overrides: str) -> None:
    hpcfl.sweep(
        "fedgtst-reduced",
        "source=mnist,mnist,mnist,cifar10",
        "target=mnist-m,usps,svhn,svhn",
        "evaluate.every=0",
        "evaluate.gradient_statistics=false",
        "finetune.optimizer=lbfgs",
        "finetune.layer=features.5",
        "finetune.floor=false",
        "fedavg:client.lr=0.01",
        "feddecorr:algorithm=feddecorr",
        *overrides,
        together=["source,target"],
        seeds=list(range(3, 11)),
        only=["fedavg", "feddecorr"],
        out=out,
    )


if __name__ == "__main__":
    {"choose": choose, "confirm": confirm, "feddecorr": feddecorr}[sys.argv[1]](*sys.argv[2:])
