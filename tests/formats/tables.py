"""Sample folders with tables, and the script to write them.

    PYTHONPATH=tests python -c "from formats import tables; tables.write('FOLDER', tables.MISREAD)"

`format_1_misread` is from version 0.1.0, and `format_1_tables` from the first version to write
`features.json`.
"""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np

import hpcfl

COMMON = (
    "rounds=1",
    "model=linear",
    "partition.clients=2",
    "engine.threads=1",
    "finetune.epochs=2",
)
MISREAD = {
    "turned": ("source=plain.csv", "target=turned.csv"),
    "renamed": ("source=plain.csv", "target=renamed.csv"),
    "codes": ("source=codes.csv",),
}
ENCODED = {"wards": ("source=wards.csv", "source.missing=impute", "input.standardise=true")}


def write_tables():
    a, b = np.random.default_rng(0).normal(size=(2, 30)).round(2)
    y = (a > 0).astype(int)
    tables = {
        "plain": {"a": a, "b": b, "label": y},
        "turned": {"b": b, "a": a, "label": y},
        "renamed": {"p": a, "q": b, "label": y},
        "codes": {"a": a, "label": ["250.1", "250.10", "401.9"] * 10},
        "wards": {"a": ["?", "?", *a[2:]], "ward": ["east", "west", "west"] * 10, "label": y},
    }
    for name, table in tables.items():
        rows = [table, *zip(*table.values(), strict=True)]
        Path(f"{name}.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def write(folder, runs):
    Path(folder).mkdir()
    with contextlib.chdir(folder):
        os.environ["HPCFL_HOME"] = str(Path("home").absolute())
        write_tables()
        for name, options in runs.items():
            hpcfl.run(*COMMON, *options, out=name)
            config = Path(name, "config.toml")
            config.write_text(config.read_text().replace(str(Path.cwd()), "/FOLDER"))
        shutil.rmtree("home/digests")
