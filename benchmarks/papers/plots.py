"""Draw the figures of docs/results.md, from the runs that are kept in `results`.

python benchmarks/papers/plots.py
"""

from pathlib import Path

import pandas
from matplotlib.figure import Figure
from tables import POSTER, READINGS, RESULTS, Runs, criteria, half_width

IMAGES = Path(__file__).parents[2] / "docs" / "images"


def logit_steps() -> Figure:
    runs, figure = Runs("logit", "source_accuracy"), Figure((4.2, 2.8), layout="constrained")
    pairs = (criteria(runs, arm="steps", steps=count) for count in POSTER)
    gains, axes = [adjusted - plain for plain, adjusted in pairs], figure.subplots()
    means, bars = [gain.mean() for gain in gains], list(map(half_width, gains))
    axes.axhline(0, color="0.7", linewidth=0.8)
    axes.errorbar(POSTER.keys(), means, bars, fmt="o-", color="#0072b2", capsize=3, label="hpcfl")
    axes.plot(POSTER.keys(), POSTER.values(), "s--", color="#d55e00", label="The poster")
    axes.set(xscale="log", xlabel="Steps a round", ylabel="Gain from adjustment (points)")
    axes.set_xticks(list(POSTER), [f"{count:,}" for count in POSTER])
    axes.minorticks_off()
    axes.legend(frameon=False)
    return figure


def gradients() -> Figure:
    """A line for each seed."""
    rounds = pandas.read_csv(RESULTS / "fedgtst-cifar-rounds.csv")
    rounds["test_accuracy"] *= 100
    figure = Figure((8.4, 2.8), layout="constrained")
    panels = {
        "gradient_norm": ("Gradient norm", "log"),
        "gradient_variance": ("Gradient variance", "log"),
        "test_accuracy": ("CIFAR-10 accuracy (%)", "linear"),
    }
    styles = dict(
        zip(READINGS, [("#0072b2", "-"), ("#d55e00", "--"), ("#009e73", ":")], strict=True)
    )
    for axes, (name, (label, scale)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        lines = {}
        for (arm, _), run in rounds.groupby(["arm", "seed"]):
            colour, dashes = styles[arm]
            (lines[arm],) = axes.plot(run["round"], run[name], dashes, color=colour, linewidth=1.1)
        axes.set(xlabel="Round", ylabel=label, yscale=scale)
    labels = [READINGS[arm].replace("`", "") for arm in lines]
    figure.legend(lines.values(), labels, loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    gradients().savefig(IMAGES / "fedgtst-gradients.png", dpi=200)
    logit_steps().savefig(IMAGES / "logit-steps.png", dpi=200)
