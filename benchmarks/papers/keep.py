"""Add the runs of sweeps to a table in `results`, from which tables.py makes the manual's figures.

python benchmarks/papers/keep.py NAME SWEEP_FOLDER...

Runs that measured gradient statistics also give a line for each such round, in NAME-rounds.csv.
"""

import io
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas
from tables import RESULTS
from transfer import tuned_options

import hpcfl

OPTIONS = """rounds model.name client.steps client.lr loss.adjustment loss.share_prior algorithm.xi
algorithm.norms algorithm.l2r algorithm.gamma algorithm.reading finetune.optimizer""".split()  # noqa: SIM905
TRANSFER_OPTIONS = ["source.dataset", "target.dataset", "finetune.layer", "setting"]
SCORES = """source_accuracy client_accuracy_mean target_validation_accuracy target_accuracy
untrained_accuracy target_head_l2 best_round""".split()  # noqa: SIM905
CURVES = ["test_accuracy", "gradient_norm", "gradient_variance", "guide_norm"]


def runs_of(folders: list[Path]) -> Iterator[tuple[dict, hpcfl.Run]]:
    for folder in folders:
        for row in hpcfl.Sweep(folder).results():
            if row["state"] in ("finished", "diverged"):
                yield row, hpcfl.load(folder / row["folder"])
            else:
                print(f"{folder / row['folder']} is {row['state']}, and is left out")


def keep(name: str, folders: list[Path]) -> None:
    options = TRANSFER_OPTIONS if name.startswith("transfer") else OPTIONS
    lines, rounds, tuned = [], [], tuned_options()
    for row, run in runs_of(folders):
        config = pandas.json_normalize(run.config).iloc[0].to_dict()
        if options is TRANSFER_OPTIONS:
            option = tuned[row["arm"]]
            config["setting"] = f"{option}={config[option]:g}"
        which = {"arm": row["arm"] or "all", "seed": row["seed"]}
        which |= {k: config[k] for k in options if k in config}
        outcome = {"state": row["state"], "last_round": row["round"]}
        scores = {k: row.get(k) for k in SCORES}
        lines.append(which | outcome | scores)
        measured = (metrics for metrics in run.metrics if "gradient_norm" in metrics)
        which.pop("finetune.optimizer", None)  # The heads share a pretraining.
        rounds += [which | {k: metrics.get(k) for k in ("round", *CURVES)} for metrics in measured]
    if not lines:
        sys.exit("no run of these sweeps has ended; wait for them, or name other folders")
    found = {RESULTS / f"{name}.csv": lines, RESULTS / f"{name}-rounds.csv": rounds}
    keys = ["arm", *options, "seed", "round"]
    tables = {file: with_lines(file, new, keys) for file, new in found.items() if new}
    for file, table in tables.items():
        table.to_csv(file, index=False, float_format="%.6g")


def with_lines(file: Path, lines: list[dict], keys: list[str]) -> pandas.DataFrame:
    table = pandas.DataFrame(lines)
    if file.exists():
        table = pandas.concat([pandas.read_csv(file), table.dropna(axis=1, how="all")])
    table = table.dropna(axis=1, how="all")
    keys = [key for key in keys if key in table]
    table = table[[*keys, *(name for name in table if name not in keys)]]
    text = table.sort_values(keys).to_csv(index=False, float_format="%.6g")
    table = pandas.read_csv(io.StringIO(text)).drop_duplicates()  # As rounded in the file.
    if table.duplicated(keys).any():
        sys.exit(f"two runs have the same {', '.join(keys)}, and differ; keep them under two names")
    return table


if __name__ == "__main__":
    keep(sys.argv[1], [Path(folder) for folder in sys.argv[2:]])
