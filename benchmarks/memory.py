"""Peak memory and time of runs that are large in one direction: `python benchmarks/memory.py`.

Each case is a run on one rank and one thread, in a process of its own. It needs Linux, 5 GB of
memory and 12 GB in the temporary folder. Name some cases to run only those.
"""

import argparse
import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from workloads import peak_megabytes

WIDE = 10_000
"""A square Linear layer of this width has 100 million weights."""
PROBED_ROWS, PROBED_TESTS, PROBED_WIDTH = 250_000, 10_000, 512
ADDRESS_SPACE = 10 << 30


def rows(sizes, shape=(16,), classes=10, test=100, dtype=np.float32) -> dict:
    rng, count = np.random.default_rng(0), int(np.sum(sizes))
    x = (rng.random((count + test, *shape), np.float32) * (255 if dtype is np.uint8 else 1)).astype(
        dtype
    )
    y = np.arange(count + test) % classes
    train = {"x_train": x[:count], "y_train": y[:count]}
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return {**train, "client_train": owners, "x_test": x[count:], "y_test": y[count:]}


def large_model(kind: str, frozen: bool = False) -> Callable:
    def build(shape, classes):
        from torch import nn

        if kind == "one layer":
            body, width = [nn.Linear(shape[0], WIDE), nn.ReLU(), nn.Linear(WIDE, WIDE)], WIDE
        else:
            body, width = [nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 512, 1)], 512 * 16
            for _ in range(42):
                body += [nn.Conv2d(512, 512, 3, padding=1), nn.GroupNorm(8, 512), nn.ReLU()]
        features = nn.Sequential(*body, nn.Flatten()).requires_grad_(not frozen)
        return nn.Sequential(features, nn.Linear(width, classes))

    return build


def normalised(shape, classes):
    from torch import nn

    layers = nn.Linear(shape[0], 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, classes)
    return nn.Sequential(*layers)


def times_the_model(run, bare: float, peak: float) -> str:
    model = (run.path / "model.safetensors").stat().st_size / 2**20
    return f"{(peak - bare) / model:.1f} times the model"


def times_the_features(run, bare: float, peak: float) -> str:
    features = (PROBED_ROWS + PROBED_TESTS) * PROBED_WIDTH * 4 / 2**20
    return f"{(peak - bare) / features:.1f} times the features"


def one_evaluation(run, *_) -> str:
    return f"{run.result['time']['evaluation'] / 2:.1f} s an evaluation"  # And one at the end.


def against_numpy(run, *_) -> str:
    """All that the round takes beyond the same round under the mean is put down to the rule."""
    import hpcfl

    config = run.config | {"server": {"aggregator": "mean"}}
    mean = hpcfl.run(config, out=run.path.with_name("mean")).metrics[-1]["seconds"]
    size = sum(tensor.numel() for tensor in run.weights().values())
    updates = np.random.default_rng(0).standard_normal((1000, size), np.float32)
    began = time.perf_counter()
    np.median(updates, 0)
    return (
        f"{run.metrics[-1]['seconds'] - mean:.1f} s a round more than the mean, and "
        f"{run.result['time']['communication'] / len(run.metrics):.1f} s of communication; "
        f"`numpy.median` takes {time.perf_counter() - began:.1f} s"
    )


def resumed(run, *_) -> str:
    import hpcfl

    hpcfl.run(run.config, rounds=run.config["rounds"] + 1, out=run.path)
    newest = max(run.path.glob("checkpoints/round-*"))
    size = sum(path.stat().st_size for path in newest.iterdir()) / 2**20
    return f"{size:,.0f} MB of state; {peak_megabytes():,.0f} MB at most after resuming too"


@dataclass(frozen=True)
class Case:
    title: str
    data: Callable[[], dict]
    overrides: str
    objects: dict = field(default_factory=dict)
    note: Callable[..., str] = lambda *_: ""
    address_space: int = ADDRESS_SPACE


def large(title: str, kind: str, frozen: bool = False) -> Case:
    overrides = "rounds=2 engine.stack_size=1 client.batch_size=4 client.lr=1e-4"
    objects = {"model": large_model(kind, frozen)}
    return Case(title, lambda: rows([8] * 3, test=10), overrides, objects, times_the_model)


def many_classes() -> dict:
    return rows([2500] * 4, classes=10_000, test=50_000)


def skewed(**options) -> Callable[[], dict]:
    return lambda: rows([2_000_000] + [2] * 255, **options)


def tested(title: str, overrides: str, **objects) -> Case:
    overrides += " partition.test_share=0.3 server.participation=0.001"
    sizes = np.random.default_rng(0).integers(4, 20, 100_000)
    return Case(title, lambda: rows(sizes), overrides, objects, one_evaluation)


def robust(title: str, rule: str) -> Case:
    overrides = f"rounds=2 model.name=mlp model.hidden=[6963] server.aggregator={rule}"
    return Case(title, lambda: rows([2] * 1000), overrides, note=against_numpy)


SKEWED = "model=linear client.batch_size=1024 engine.stack_size=256"
CASES = {
    "large": large("100 million parameters in one Linear layer", "one layer"),
    "large-frozen": large("The same, frozen", "one layer", frozen=True),
    "deep": large("100 million parameters in 42 convolutions", "convolutions"),
    "deep-frozen": large("The same, frozen", "convolutions", frozen=True),
    "classes": Case("10,000 classes, 50,000 test rows", many_classes, "model=linear"),
    "classes-target": Case(
        "The same as a target",
        many_classes,
        "model=linear target.dataset=data.npz finetune.epochs=1",
    ),
    "probe": Case(
        "The linear probe on 260,000 rows of 512 features",
        lambda: rows([PROBED_ROWS], test=PROBED_TESTS),
        f"model.name=mlp model.hidden=[{PROBED_WIDTH}] client.steps=1 target.dataset=data.npz "
        "finetune.optimizer=lbfgs finetune.l2=[10,1]",
        note=times_the_features,
    ),
    "skewed-alone": Case(
        "One client of 2 million rows and 255 of 2, in stacks of one",
        skewed(),
        f"{SKEWED} engine.stack_size=1",
    ),
    "skewed": Case("The same in one stack", skewed(), SKEWED),
    "skewed-measured": Case(
        "The same with augmentation and gradient statistics",
        skewed(shape=(1, 4, 4), dtype=np.uint8),
        f"{SKEWED} source.images=true input.flip=true evaluate.gradient_statistics=true",
    ),
    "skewed-low-rank": Case(
        "One client of 500 rows and 255 of 2, with low-rank updates of a 1,024-wide layer",
        lambda: rows([500] + [2] * 255),
        "model.name=mlp model.hidden=[1024,1024] client.batch_size=10 engine.stack_size=256",
    ),
    "tests": tested("100,000 clients with tests of their own", "", model=normalised),
    "tests-fedper": tested("The same under FedPer", "algorithm=fedper", model=normalised),
    "tests-fedbn": tested("The same under FedBN", "algorithm=fedbn", model=normalised),
    "median": robust("The median of 1,000 updates of 188,000 values", "median"),
    "trimmed": robust("Their trimmed mean", "trimmed"),
    "scaffold": Case(
        "SCAFFOLD on 1,000 clients, with 2 GB of address space",
        lambda: rows([2] * 1000),
        "rounds=4 algorithm=scaffold model.name=mlp model.hidden=[1000,1000] "
        "server.participation=0.25",
        note=resumed,
        address_space=2 << 30,
    ),
}


def measure(case: Case) -> list[str]:
    """In a folder that holds the data."""
    resource.setrlimit(resource.RLIMIT_AS, (case.address_space, case.address_space))
    import torch  # noqa: F401

    bare = peak_megabytes()
    import hpcfl

    common = "rounds=1 source.dataset=data.npz partition.scheme=given"
    common += " engine.threads=1 engine.device=cpu"
    with contextlib.redirect_stdout(io.StringIO()):
        began = time.perf_counter()
        try:
            run = hpcfl.run(*common.split(), *case.overrides.split(), **case.objects, out="run")
        except hpcfl.HpcflError as error:
            return [f"{peak_megabytes():,.0f}", "", f"Fails: {str(error)[-100:]}"]
        seconds, peak = time.perf_counter() - began, peak_megabytes()
        return [f"{peak:,.0f}", f"{seconds:.1f}", case.note(run, bare, peak)]


def apart(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(Path(scratch, "data.npz"), **CASES[name].data())
        done = subprocess.run(
            [sys.executable, str(Path(__file__).resolve()), "--here", name],
            cwd=scratch,
            env={**os.environ, "HPCFL_HOME": scratch, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
    return ["", "", f"Exit code {done.returncode}"] if done.returncode else json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(CASES[options.here])))
        return
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    print("Multiples count what is above Python with torch imported.\n")
    print("| Case | Peak MB | Seconds | Note |\n|---|---|---|---|")
    for name in options.cases or CASES:
        print(f"| {' | '.join([CASES[name].title, *apart(name)])} |", flush=True)


if __name__ == "__main__":
    main()
