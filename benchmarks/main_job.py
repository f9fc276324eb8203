"""Seconds from start to exit of FedGTST from MNIST to MNIST-M on two ranks. speed.py runs this."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import hpcfl
from hpcfl.cluster.launch import mpiexec

PROGRAM = [sys.executable, "-m", "hpcfl"]


def seconds_of(command: list[str], home: str) -> float:
    began, environment = time.perf_counter(), {**os.environ, "HPCFL_HOME": home}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - began


def time_main_job(data: Path | None, kernels: list[str], repeats: int, more: list[str]) -> None:
    """`more` holds overrides. The stores are built once, and timed by themselves."""
    if not (data and (data / "mnist").is_dir() and (data / "mnist-m").is_dir()):
        print("\nThe main job is skipped: --data or HPCFL_TEST_DATA must hold mnist and mnist-m.")
        return
    job = ["mnist-to-mnistm", f"source.root={data}/mnist", f"target.root={data}/mnist-m", *more]
    seconds, accuracy = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as home:
        building = seconds_of([*PROGRAM, "data", "prepare", *job], home)
        for repeat in range(repeats):
            for name in kernels:
                out = f"{home}/{name}-{repeat}"
                run = [*PROGRAM, "run", *job, f"engine.kernels={name}", "--out", out]
                seconds[name].append(seconds_of([mpiexec(), "-n", "2", *run], home))
                accuracy[name] = hpcfl.load(out).result["target_accuracy"]
    print("\n| The main job | Seconds from start to exit | Target accuracy |\n|---|---|---|")
    print(f"| Building its stores, once | {building:.1f} | |")
    for name, trials in seconds.items():
        figure = f"{median(trials):.1f} ({min(trials):.1f}-{max(trials):.1f})"
        print(f"| hpcfl 2, {name} kernels | {figure} | {accuracy[name]:.1%} |")
