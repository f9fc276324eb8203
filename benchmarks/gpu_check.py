"""Check a device against the CPU: the same results, repeatable bits, and speed.

Exits with 1 if a check fails. `--device cpu` tries the script itself where there is no GPU.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import families
import numpy as np
import torch
from workloads import DEFAULT, WORKLOADS, write_data

import hpcfl

CASES = {
    "FedAvg, LeNet": "model=lenet",
    "FedGTST, BatchNorm, Adam": (
        "model=lenet model.norm=batch algorithm=fedgtst client.optimizer=adam client.lr=1e-3"
    ),
    "SCAFFOLD, logit, MLP": "algorithm=scaffold loss.adjustment=logit client.momentum=0.5",
    "FedIIR, median, crops": "model=lenet algorithm=fediir server.aggregator=median input.crop=2",
}
FAMILIES = {
    "cnn1d": "algorithm=fedgtst",
    "transformer": "algorithm=fedgtst source.text=x",
    "lstm": "source.text=x",
    "unet": "task=segmentation",
}
"""The models that vmap stacks. Each has its workload's data."""
COMMON = "rounds=3 partition.scheme=given client.batch_size=4 client.lr=0.01 evaluate.every=0"


def run(data: Path, settings: str, ranks: int | None = None) -> hpcfl.Run:
    options = [f"source.dataset={data}", *settings.split()]
    with contextlib.redirect_stdout(io.StringIO()):
        return hpcfl.run(*options, out=tempfile.mkdtemp(dir=data.parent), ranks=ranks)


def distance(first: hpcfl.Run, second: hpcfl.Run) -> float:
    others = second.weights()
    return max(float((t.double() - others[k]).abs().max()) for k, t in first.weights().items())


def check(folder: Path, device: str) -> bool:
    images, passed = folder / "small.npz", True
    write_data(replace(WORKLOADS["skewed"], clients=6, samples=30), images)
    cases = {name: (images, case) for name, case in CASES.items()}
    for name, case in FAMILIES.items():
        small = replace(families.WORKLOADS[name], clients=6, samples=10)
        np.savez(folder / f"{name}.npz", **families.make_data(small))
        cases[name] = folder / f"{name}.npz", f"model={name} engine.runner=vmap {case}"
    print("| Case | float64, from the CPU | Again | 2 ranks | CUDA graphs | bfloat16 |")
    print("|---|---|---|---|---|---|")
    for name, (data, case) in cases.items():
        base = f"{COMMON} {case} engine.stack_size=3 engine.threads=1 engine.device={device}"
        double, single = run(data, f"{base} engine.precision=float64"), run(data, base)
        # Each distance between weights, and the most that it may be.
        found = [
            (
                distance(double, run(data, f"{base} engine.precision=float64 engine.device=cpu")),
                1e-8,
            ),
            (distance(single, run(data, base)), 0),
            (distance(single, run(data, base, ranks=2)), 0),
            (
                distance(
                    double, run(data, f"{base} engine.precision=float64 engine.cuda_graphs=true")
                ),
                1e-8,
            ),
            (distance(single, run(data, f"{base} engine.precision=bfloat16")), 0.2),
        ]
        passed &= all(value <= most for value, most in found)
        cells = [f"{value:.1e}{'' if value <= most else ' FAILED'}" for value, most in found]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return passed


def time_workloads(folder: Path, device: str, names: list[str]) -> None:
    variants = ["engine.device=cpu", "", "engine.precision=bfloat16", "engine.cuda_graphs=true"]
    print(f"\n| Seconds a round | CPU | {device} | bfloat16 | CUDA graphs |\n|---|---|---|---|---|")
    for name in names:
        load, data = WORKLOADS[name], folder / f"{name}.npz"
        write_data(load, data)
        base = (
            f"{COMMON} model={load.model} algorithm={load.algorithm} engine.device={device} "
            f"client.batch_size={load.batch} server.participation={load.cohort / load.clients} "
            f"client.optimizer={load.optimizer}"
        )
        runs = [run(data, f"{base} {variant}") for variant in variants]
        cells = [f"{np.median([row['seconds'] for row in r.metrics[1:]]):.3f}" for r in runs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def time_families(folder: Path, device: str) -> None:
    print(f"\n| Seconds a round on {device} | vmap | loop |\n|---|---|---|")
    for name in FAMILIES:
        load = families.WORKLOADS[name]
        runs = [
            families.with_hpcfl(
                load, families.make_data(load), folder, 3, device=device, runner=way
            )
            for way in ("vmap", "loop")
        ]
        cells = [f"{np.median([row['seconds'] for row in r.metrics[1:]]):.3f}" for r in runs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--workloads", nargs="*", default=DEFAULT)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU; run this on a GPU node, with a CUDA build of torch")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HPCFL_HOME"] = scratch
        passed = check(Path(scratch), options.device)
        time_workloads(Path(scratch), options.device, options.workloads)
        time_families(Path(scratch), options.device)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
