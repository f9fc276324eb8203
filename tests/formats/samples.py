"""What the sample folders hold, and the script that writes one for a new format.

    PYTHONPATH=tests python -m formats.samples tests/formats/format_2

A released format's folder stands for the files that users have, so it is never written again.
"""

import contextlib
import os
import shutil
import signal
import struct
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import hpcfl
from hpcfl.experiment import pretraining

# Named sets without a root keep paths out of the configs. Their files here are made up.
COMMON = {
    "source": {"dataset": "mnist", "validation": 0.25},
    "partition": {"scheme": "dirichlet", "clients": 4, "alpha": 1.0, "min_size": 3, "seed": 0},
    "model": {"name": "mlp", "hidden": [4]},
    "client": {"lr": 0.5, "batch_size": 4},
    "engine": {"precision": "float64", "device": "cpu", "threads": 1, "stack_size": 2},
}
FINISHED = COMMON | {
    "rounds": 3,
    "target": {"dataset": "fashion-mnist"},
    "algorithm": {"name": "fedgtst", "xi": 0.1},
    "evaluate": {"every": 1, "patience": 9},
    "finetune": {"epochs": 20, "lr": 0.1},
}
STOPPED = COMMON | {
    "rounds": 5,
    "algorithm": {"name": "scaffold"},
    "client": COMMON["client"] | {"transforms": [{"name": "topk", "share": 0.5}]},
    "server": {"optimizer": "adam", "lr": 0.1, "participation": 0.5, "sampler": {"name": "power"}},
}
STOPPED_AFTER = 2
SWEEP = COMMON | {"rounds": 2}
SEEDS = [0, 1]


def write_idx(folder, seed, side=2, sizes=(48, 21), classes=3):
    """Noisy patterns, in the four files that MNIST comes in."""
    rng = np.random.default_rng(seed)
    patterns = rng.integers(2, size=(classes, side, side)) * 150
    folder.mkdir(parents=True)
    for split, size in zip(("train", "t10k"), sizes, strict=True):
        y = np.arange(size) % classes
        x = patterns[y] + rng.integers(106, size=(size, side, side))
        for name, array in (("images-idx3", x), ("labels-idx1", y)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.astype("u1").tobytes())


def write(folder):
    folder.mkdir()
    os.environ["HPCFL_HOME"] = str(folder / "home")
    write_idx(folder / "home/downloads/mnist", seed=1)
    write_idx(folder / "home/downloads/fashion-mnist", seed=2)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in SEEDS:  # Where the plain loop starts from.
            start = hpcfl.run(COMMON, rounds=0, seed=seed, out=f"{scratch}/{seed}")
            shutil.copy(start.path / "model.safetensors", folder / f"start-{seed}.safetensors")
    hpcfl.run(FINISHED, out=folder / "finished")
    hpcfl.sweep(SWEEP, seeds=SEEDS, out=folder / "sweep")

    def interrupted(context, state, plan, poll, run_round=pretraining.run_round):
        if plan.round == STOPPED_AFTER:
            signal.raise_signal(signal.SIGUSR1)
        return run_round(context, state, plan, poll)

    with (
        mock.patch.object(pretraining, "run_round", interrupted),
        contextlib.suppress(hpcfl.StoppedError),
    ):
        hpcfl.run(STOPPED, out=folder / "stopped")
    shutil.rmtree(folder / "home/digests")  # They describe this machine's files.


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
