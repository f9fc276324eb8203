"""Seconds from start to exit of FedGTST from MNIST to MNIST-M on two ranks. speed.py runs this."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hpcfl
from hpcfl.cluster.launch import mpiexec

PROGRAM = [sys.executable, "-m", "hpcfl"]


def seconds_of(command: list[str], home: str) -> float:
    began, environment = time.perf_counter(), {**os.environ, "HPCFL_HOME": home}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - began


def time_main_job(data: Path | None, kernels: list[str], more: list[str]) -> None:
    """`more` holds overrides. The stores are built once, and timed by themselves."""
    if not (data and (data / "mnist").is_dir() and (data / "mnist-m").is_dir()):
        print("\nThe main job is skipped: --data or HPCFL_TEST_DATA must hold mnist and mnist-m.")
        return
    job = ["mnist-to-mnistm", f"source.root={data}/mnist", f"target.root={data}/mnist-m", *more]
    print("\n| The main job | Seconds from start to exit | Target accuracy |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as home:
        building = seconds_of([*PROGRAM, "data", "prepare", *job], home)
        print(f"| Building its stores, once | {building:.0f} | |", flush=True)
        for name in kernels:
            run = [*PROGRAM, "run", *job, f"engine.kernels={name}", "--out", f"{home}/{name}"]
            seconds = seconds_of([mpiexec(), "-n", "2", *run], home)
            accuracy = hpcfl.load(f"{home}/{name}").result["target_accuracy"]
            print(f"| hpcfl 2, {name} kernels | {seconds:.0f} | {accuracy:.1%} |", flush=True)
