"""The workloads that every simulator in speed.py runs, and how each reports its figures."""

import json
import os
import runpy
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

MEAN, STD = 0.5, 0.125
XI = 1e-5
STANDARD_SHARE = 0.1


@dataclass(frozen=True)
class Workload:
    model: str
    """A built-in one, or `file.py:build`."""
    clients: int
    samples: int
    cohort: int
    batch: int
    shape: tuple[int, ...] = (3, 32, 32)
    dirichlet: float | None = None
    algorithm: str = "fedavg"
    optimizer: str = "sgd"
    lr: float = 0.05

    def build(self):
        from hpcfl.models import MODELS

        file, _, name = self.model.rpartition(":")
        return (runpy.run_path(file) if file else MODELS)[name](self.shape, 10)


WORKLOADS = {
    "silo": Workload("lenet", 10, 2000, 10, 64),
    "device": Workload("lenet", 1000, 50, 100, 10),
    "tiny": Workload("mlp", 10_000, 20, 500, 10, shape=(1, 28, 28)),
    "skewed": Workload("lenet", 200, 250, 40, 32, dirichlet=0.3),
    "fedgtst": Workload("lenet", 1000, 50, 100, 10, algorithm="fedgtst"),
    "cifar-cnn": Workload("cifar-cnn", 1000, 50, 50, 10, lr=0.1),
    "resnet": Workload("resnet18", 8, 64, 8, 32),
}
DEFAULT = list(WORKLOADS)
"""The others run only when they are named."""
_PADDED = f"{Path(__file__).resolve().with_name('padded.py')}:build"
WORKLOADS |= {
    "mcmahan": Workload("cnn", 100, 600, 10, 10, shape=(1, 28, 28)),
    "padded": replace(WORKLOADS["device"], model=_PADDED, shape=(1, 28, 28)),
    "device-adam": replace(WORKLOADS["device"], optimizer="adam", lr=1e-3),
}


def write_data(workload: Workload, path: Path) -> None:
    """Ten blocky patterns under noise, sorted by client: easy enough to show that a run learns."""
    rng, count = np.random.default_rng(0), workload.clients * workload.samples
    channels, side, _ = workload.shape
    patterns = rng.integers(0, 2, (10, channels, side // 4, side // 4), np.uint8) * 192
    patterns = patterns.repeat(4, 2).repeat(4, 3)
    y = rng.integers(0, 10, count + 100)
    owners = np.arange(count) // workload.samples
    if workload.dirichlet:
        for label in range(10):
            rows = np.flatnonzero(y[:count] == label)
            shares = rng.dirichlet([workload.dirichlet] * workload.clients)
            owners[rows] = rng.choice(workload.clients, len(rows), p=shares)
        y[:count], owners = y[np.argsort(owners)], np.sort(owners)
    x = patterns[y] + rng.integers(0, 64, (len(y), *workload.shape), np.uint8)
    train = {"x_train": x[:count], "y_train": y[:count], "client_train": owners}
    np.savez(path, **train, x_test=x[count:], y_test=y[count:])


def peak_megabytes() -> float:
    """Not `ru_maxrss`, which starts at the size of the process that forked this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


class Trial:
    """One process of one simulator. Its arguments: workload, data file, rounds, layout."""

    def __init__(self) -> None:
        name, self.data, rounds, layout = sys.argv[1:]
        self.workload, self.rounds = WORKLOADS[name], int(rounds)
        self.channels_last = layout == "channels_last"
        self.marks: list[float] = []

    def cohort(self, round: int) -> list[int]:
        """The clients that hpcfl draws, so that all do the same work."""
        from hpcfl.keys import generator

        rng = generator(0, "cohort", round)
        return rng.choice(self.workload.clients, self.workload.cohort, replace=False).tolist()

    def load(self):
        """A new module, and a function that gives a client's shuffled inputs and labels."""
        import torch

        from hpcfl.keys import key

        with np.load(self.data) as file:
            x, y = torch.from_numpy(file["x_train"]), torch.from_numpy(file["y_train"])
            self.sizes = np.bincount(file["client_train"])
        offsets = np.cumsum([0, *self.sizes]).tolist()
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        x = x.contiguous(memory_format=layout)

        def read(client: int):
            rows = offsets[client] + torch.randperm(offsets[client + 1] - offsets[client])
            return scaled(x[rows]), y[rows]

        torch.manual_seed(key(0, "model"))  # The weights that hpcfl starts from.
        return self.workload.build().to(memory_format=layout), read

    def mark(self) -> None:
        """Call before the first round and after each."""
        self.marks.append(time.time())

    def report(self, model, **more) -> None:
        import torch

        megabytes = peak_megabytes()
        with np.load(self.data) as file, torch.no_grad():
            x, y = scaled(torch.from_numpy(file["x_test"])), torch.from_numpy(file["y_test"])
            # Only BatchNorm is in train mode, since not every simulator averages its statistics.
            for layer in model.modules():
                layer.training = isinstance(layer, torch.nn.BatchNorm2d)
            test_loss = torch.nn.functional.cross_entropy(model(x), y).item()
        figures = {"marks": self.marks, "megabytes": megabytes, "test_loss": test_loss, **more}
        os.write(1, f"FIGURES {json.dumps(figures)}\n".encode())  # One write, so ranks cannot mix.


def scaled(images):
    return images.float().sub_(255 * MEAN).div_(255 * STD)
