"""Print the tables of docs/results.md, from the runs that are kept in `results`.

python benchmarks/papers/tables.py
"""

from collections.abc import Iterable
from pathlib import Path

import pandas
from scipy import stats

RESULTS = Path(__file__).parent / "results"
HEADS = {"lbfgs": "Linear probe", "sgd": "SGD at 0.005", "adam": "Adam at 0.005"}
POSTER = {4: -3.8, 16: -3.1, 64: -2.8, 256: 0.5, 1024: 4.7}
"""The gain from adjustment by steps a round, as read from the poster's figure."""
NARROW = 1.5
"""An interval that reaches no further from its mean, in points, bounds an effect."""


class Runs:
    def __init__(self, name: str, score: str) -> None:
        self.table, self._score = pandas.read_csv(RESULTS / f"{name}.csv"), score
        self.table.columns = [column.rpartition(".")[2] for column in self.table]

    def __call__(self, score: str | None = None, **options: object) -> pandas.Series:
        """By seed, for the one setting that has these options. Accuracies are in percent."""
        rows, score = self.table, score or self._score
        for name, value in options.items():
            rows = rows[rows[name] == value]
        found = rows.set_index("seed")[score]
        assert len(found) and found.index.is_unique and found.notna().all(), options
        return found * (100 if "accuracy" in score else 1)


def mean(values: pandas.Series, decimals: int = 1) -> str:
    return f"{values.mean():.{decimals}f} ± {values.std():.{decimals}f}"


def half_width(values: pandas.Series) -> float:
    return stats.t.ppf(0.975, values.count() - 1) * values.sem()


def interval(differences: pandas.Series) -> str:
    """Student's. A seed that only one side has would make it differ from the two means."""
    assert differences.notna().all()
    middle, half = differences.mean(), half_width(differences)
    return f"{middle:+.1f} [{middle - half:+.1f}, {middle + half:+.1f}]"


def verdict(effects: pandas.Series) -> str:
    """For a claim that they are above 0."""
    middle, half = effects.mean(), half_width(effects)
    if abs(middle) > half:
        return "Confirmed" if middle > 0 else "Contradicted"
    return "Bounded" if half <= NARROW else "Open"


def table(header: Iterable[object], *rows: Iterable[object]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * lines[0].count(" |") + "|", *lines[1:]])


def choice_of_xi() -> str:
    runs = Runs("fedgtst-xi", "target_validation_accuracy")
    found = [runs(arm="fedavg"), *(runs(xi=xi) for xi in (1e-5, 1e-4, 1e-3))]
    return table(["FedAvg", "`xi` 1e-5", "`xi` 1e-4", "`xi` 1e-3"], map(mean, found))


def mnist() -> str:
    runs, rows = Runs("fedgtst-mnist", "target_accuracy"), []
    for head, name in HEADS.items():
        floor, plain, ours = (
            runs(arm=a, optimizer=head) for a in ("untrained", "fedavg", "fedgtst")
        )
        rows.append([name, mean(floor), mean(plain), mean(ours), interval(ours - plain)])
    for score, name in {"source_accuracy": "Source accuracy", "last_round": "Rounds run"}.items():
        plain, ours = (runs(score, arm=arm, optimizer="lbfgs") for arm in ("fedavg", "fedgtst"))
        rows.append([name, "", mean(plain), mean(ours), interval(ours - plain)])
    header = ["Untrained", "FedAvg", "FedGTST", f"Difference, in {(ours - plain).count()} seeds"]
    return table(["Head on MNIST-M", *header], *rows)


READINGS = {"fedavg": "FedAvg", "fedgtst": "FedGTST", "global": "FedGTST, `norms=global`"}


def cifar() -> str:
    runs, rows = Runs("fedgtst-cifar", "target_accuracy"), []
    cases = {name: ("target_accuracy", head) for head, name in HEADS.items()}
    for name, (score, head) in (cases | {"Source accuracy": ("source_accuracy", "lbfgs")}).items():
        plain, *readings = (runs(score, arm=arm, optimizer=head) for arm in READINGS)
        floor = runs("untrained_accuracy", arm="fedavg", optimizer=head)
        cells = [text for ours in readings for text in (mean(ours), interval(ours - plain))]
        rows.append([name, mean(floor) if name in cases else "", mean(plain), *cells])
    plain, local, at_start = READINGS.values()
    header = ["Untrained", plain, local, "Difference", at_start, "Difference"]
    return table(["Head on SVHN", *header], *rows)


def resnet() -> str:
    runs, rows = Runs("fedgtst-resnet", "target_accuracy"), []
    floors = {"target_accuracy": mean(runs("untrained_accuracy", arm="fedavg"))}
    cases = {"Linear probe on MNIST-M": "target_accuracy", "Source accuracy": "source_accuracy"}
    for name, score in cases.items():
        plain, ours = runs(score, arm="fedavg"), runs(score, arm="fedgtst")
        rows.append([name, floors.get(score, ""), mean(plain), mean(ours), interval(ours - plain)])
    return table(["ResNet-18", "Untrained", "FedAvg", "FedGTST", "Difference"], *rows)


REDUCED_ROUNDS = 50
TUNED = {
    "fedavg": ("FedAvg", "lr"),
    "fedsr": ("FedSR", "l2r"),
    "fediir": ("FedIIR", "gamma"),
    "fedgtst": ("FedGTST", "xi"),
    "fedgtst-standard": ("FedGTST, standard guide (our variant)", "xi"),
}
"""The name of each arm of the reduced set-up, and the option that it tunes."""


def chosen(runs: Runs, arm: str) -> dict[str, object]:
    """The setting that is best on seed 0's validation data."""
    tried, option = runs.table.query("arm == @arm and seed == 0"), TUNED[arm][1]
    return {"arm": arm, option: tried[option][tried["target_validation_accuracy"].idxmax()]}


def five_methods() -> str:
    runs = Runs("fedgtst-reduced", "target_accuracy")
    rounds, fedavg = Runs("fedgtst-reduced-rounds", "gradient_norm"), chosen(runs, "fedavg")
    rows = [["Untrained features", "", mean(runs("untrained_accuracy", **fedavg)), "", "", ""]]
    statistics = "gradient_norm", "gradient_variance"
    for arm, (name, option) in TUNED.items():
        setting = chosen(runs, arm)
        ours = runs(**setting)
        gain = interval(ours - runs(**fedavg)) if setting != fedavg else ""
        last = (mean(rounds(score, round=REDUCED_ROUNDS, **setting)) for score in statistics)
        value = f"{setting[option]:g}".replace("e-0", "e-")
        rows.append([name, f"`{option}` {value}", mean(ours), gain, *last])
    header = ["Chosen", "MNIST-M", "Against FedAvg", "Gradient norm", "Gradient variance"]
    return table(["Method", *header], *rows)


def other_readings() -> str:
    runs = Runs("fedgtst-reduced", "target_accuracy")
    plain = runs(**chosen(runs, "fedavg"))
    readings = {
        "norms-at-start": "Norms are measured at the global model (`algorithm.norms=global`)",
        "first-guide-zero": "Round 1 has a penalty, with a guide of 0",
        "penalty-in-norm": "The regularised norm includes the penalty, by a finite difference",
    }
    rows = []
    for reading, name in readings.items():
        ours, last = runs(reading=reading), runs("last_round", reading=reading).max()
        gain = interval(ours - plain) if last == REDUCED_ROUNDS else ""
        rows.append([name, last, mean(ours), gain])
    return table(["Reading", "Rounds", "MNIST-M", "Against FedAvg"], *rows)


def criteria(runs: Runs, **options: object) -> tuple[pandas.Series, pandas.Series]:
    return runs(adjustment="none", **options), runs(
        adjustment="logit", share_prior=False, **options
    )


def logit_steps() -> str:
    runs, rows = Runs("logit", "source_accuracy"), []
    for count, theirs in POSTER.items():
        plain, adjusted = criteria(runs, arm="steps", steps=count)
        ours = mean(plain), mean(adjusted), interval(adjusted - plain)
        rows.append([f"{count:,}", len(plain), *ours, f"{theirs:+}"])
    return table(["Steps a round", "Seeds", "Plain", "Adjusted", "Gain", "The poster's"], *rows)


def logit_claims() -> str:
    runs = Runs("logit", "source_accuracy")

    def gain(**options: object) -> pandas.Series:
        plain, adjusted = criteria(runs, **options)
        return adjusted - plain

    base, linear = gain(arm="steps", steps=64), gain(arm="model", name="linear")
    claims = {
        "With less communication | 1,024 steps a round, against 4": (
            gain(arm="steps", steps=1024),
            gain(arm="steps", steps=4),
        ),
        "On a small budget | 8 rounds, against 32": (gain(arm="budget"), base),
        "With a more complex model | An MLP, against a linear model": (
            gain(arm="model", name="mlp"),
            linear,
        ),
        "With a more complex model | LeNet, against a linear model": (base, linear),
        "With partial participation | 3 of 10 clients, against all": (
            gain(arm="participation"),
            base,
        ),
        **{
            f"With local momentum | 0.9 at a rate of {lr}, against none at 0.05": (
                gain(arm="momentum", lr=lr),
                base,
            )
            for lr in (0.005, 0.01)
        },
    }
    rows = (
        [claim, f"{a.mean():+.1f}, against {b.mean():+.1f}", interval(a - b), verdict(a - b)]
        for claim, (a, b) in claims.items()
    )
    return table(["Adjustment helps more", "Comparison", "Gains", "Difference", "Verdict"], *rows)


def logit_limit() -> str:
    real, rows = Runs("logit", "source_accuracy"), []
    problems = {
        "Gaussians, long-tailed": (Runs("logit-gaussians", "source_accuracy"), {}),
        "Long-tailed CIFAR-10 for 32 rounds, on the clients' own tests": (
            real,
            {"arm": "long-tail", "score": "client_accuracy_mean"},
        ),
        "The same runs, on the balanced test set": (real, {"arm": "long-tail"}),
        "Balanced CIFAR-10, with a linear model for 1,024 rounds": (
            real,
            {"arm": "long-run", "name": "linear"},
        ),
    }
    for name, (runs, options) in problems.items():
        plain, adjusted = criteria(runs, **options)
        shared = ["", ""]
        if options.get("arm") != "long-run":
            found = runs(share_prior=True, **options)
            shared = [mean(found), interval(found - adjusted)]
        rows.append([name, mean(plain), mean(adjusted), interval(adjusted - plain), *shared])
    header = ["Plain", "Adjusted", "Gain", "With the shared prior", "That minus adjusted"]
    return table(["Problem", *header], *rows)


TABLES = (
    choice_of_xi,
    mnist,
    cifar,
    resnet,
    five_methods,
    other_readings,
    logit_steps,
    logit_claims,
    logit_limit,
)

if __name__ == "__main__":
    print(*(make() for make in TABLES), sep="\n\n")
