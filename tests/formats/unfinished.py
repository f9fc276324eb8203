"""A second set of sample folders, mostly of work that was cut short, and the script to write it.

    PYTHONPATH=tests python -c "from formats import unfinished; unfinished.write('FOLDER')"

They use the data in `format_1/home`. The folders hold a hash of the source of the three classes
and of `normed`, so those must stay as they are, to the letter.
"""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import numpy as np
from formats.samples import COMMON
from torch import nn

import hpcfl


class Dying(hpcfl.Sampler):
    def choose(self, population, count):
        if population.round == 2 and "TROUBLE" in os.environ:
            os._exit(3)
        return np.arange(count)


class Cancelling(hpcfl.Sampler):
    def choose(self, population, count):
        if population.round == 2 and "TROUBLE" in os.environ:
            os.kill(int(os.environ["TROUBLE"]), signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
        return np.arange(count)


class Waiting(hpcfl.Sampler):
    def choose(self, population, count):
        if population.round == 3 and "TROUBLE" in os.environ:
            signal.raise_signal(signal.SIGUSR1)
        last = population.state.setdefault("last", np.zeros(len(population.sizes), int))
        chosen = np.argsort(last, kind="stable")[:count]
        last[chosen] = population.round
        return chosen


def normed(shape, classes):
    layers = nn.Flatten(), nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(3, classes))


TRANSFER = COMMON | {"target": {"dataset": "fashion-mnist"}, "finetune": {"epochs": 2}}
SWEEP = TRANSFER | {"rounds": 3, "checkpoint": {"every": 1}}
TWO_RATES = {"grid": {"finetune.lr": [0.1, 0.2]}}
ARMS = {
    "finished": TWO_RATES,
    "diverged": TWO_RATES | {"server.lr": 1e300},
    "killed": {"server.sampler": Dying},
    "stopped": TWO_RATES | {"server.sampler": Cancelling},
    "unstarted": {"algorithm": "fedprox"},
}
PERSONAL = COMMON | {
    "rounds": 5,
    "partition": COMMON["partition"] | {"test_share": 0.3},
    "model": normed,
    "algorithm": "fedbn",
    "loss": {"adjustment": "logit", "share_prior": True},
    "server": {"optimizer": "yogi", "participation": 0.5, "sampler": Waiting},
}
EXTENDED = TRANSFER | {"rounds": 4, "server": {"momentum": 0.5, "sampler": Waiting}}
FURTHER = {
    "targets": {"again": {"dataset": "mnist"}},
    "finetune": {"mode": "full"},
    "server": {"sampler": Waiting},
}
MODEL_FILE = """from torch import nn


def build(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, classes))
"""


def write(folder):
    folder = Path(folder).absolute()
    shutil.copytree(Path(__file__).with_name("format_1") / "home", folder / "home")
    os.environ.update(HPCFL_HOME=str(folder / "home"), TROUBLE=str(os.getpid()))
    hpcfl.run(EXTENDED, rounds=2, out=folder / "extended")
    hpcfl.finetune(folder / "extended", **FURTHER, out=folder / "finetuned")
    (folder / "net.py").write_text(MODEL_FILE)
    hpcfl.run(COMMON, rounds=1, model=f"{folder}/net.py:build", out=folder / "coded")
    for cut_short in (
        lambda: hpcfl.run(EXTENDED, out=folder / "extended"),
        lambda: hpcfl.run(PERSONAL, out=folder / "personal", ranks=2),
        lambda: hpcfl.sweep(SWEEP, arms=ARMS, out=folder / "sweep"),
    ):
        with contextlib.suppress(hpcfl.StoppedError):
            cut_short()
    (folder / "net.py").unlink()
    shutil.rmtree(folder / "home")
    for claim in folder.rglob(".claim-*"):  # The killed run's describes this machine.
        claim.unlink()
