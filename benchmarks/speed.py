"""Seconds a round for hpcfl, a plain PyTorch loop, pfl and BlazeFL. Run it on an idle machine.

`make bench` installs the peers and runs this. Round 1 is a warm-up and is not counted.
It then gives each workload's arithmetic, and times the main job, whose name here is `main`.
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from timeit import repeat

import numpy as np
import torch
from main_job import time_main_job
from workloads import DEFAULT, WORKLOADS, write_data

from hpcfl.cluster.launch import mpiexec
from hpcfl.native import library

HERE = Path(__file__).resolve().parent
# hpcfl tunes glibc's allocator and the memory layout for itself, so the others get the same.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_MAX_": "0"}
ON_TORCH, COUNTING = "hpcfl 1, torch kernels", "loop, counting"
VARIABLES = {ON_TORCH: {"BENCH_KERNELS": "torch"}, COUNTING: {"BENCH_COUNT": "1"}}
PAIRS = dict.fromkeys([ON_TORCH, "loop", "loop, tuned"], "hpcfl 1")
PAIRS |= dict.fromkeys(["pfl", "blazefl"], "hpcfl 2")


def command(simulator: str, peers: dict[str, str]) -> list[str]:
    script = str(HERE / "simulators" / f"with_{re.split('[ ,]', simulator)[0]}.py")
    if simulator == "hpcfl 2":
        return [mpiexec(), "-n", "2", sys.executable, script]
    if simulator == "pfl":
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        return [peers["pfl"], "-m", "torch.distributed.run", "--nproc-per-node=2", *address, script]
    if simulator == "blazefl":
        return [peers["blazefl"], "-X", "gil=0", script]
    return [sys.executable, script]


def trial(simulator: str, name: str, folder: Path, rounds: int, layout: str, peers: dict) -> dict:
    shutil.rmtree(folder / "run", ignore_errors=True)
    environment = {
        **os.environ,
        **({} if simulator == "loop" or "hpcfl" in simulator else ALLOCATOR),
        **VARIABLES.get(simulator, {}),
        "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)]),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HPCFL_HOME": str(folder),
        "BENCH_OUT": str(folder / "run"),
    }
    arguments = [*command(simulator, peers), name, str(folder / "data.npz"), str(rounds), layout]
    began = time.time()
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
    figures = [json.loads(found) for found in re.findall(r"FIGURES (\{.*?\})", done.stdout)]
    if done.returncode:
        sys.exit(f"{simulator} failed on {name}:\n{done.stderr[-3000:]}")
    return {
        "seconds": np.diff(figures[0]["marks"])[1:].tolist(),
        "start_up": figures[0]["marks"][0] - began,
        "megabytes": max(process["megabytes"] for process in figures),
        "test_loss": figures[0]["test_loss"],
        "multiply_adds": figures[0].get("multiply_adds", [])[1:],
    }


def matrix_product_rate(side: int = 1024) -> float:
    """One core's best, in float32 multiply-adds a second."""
    torch.set_num_threads(1)
    a, b, out = torch.rand(3, side, side)
    return side**3 / min(repeat(lambda: torch.mm(a, b, out=out), number=1, repeat=30))


def compare(name: str, options: argparse.Namespace) -> str:
    """Prints the workload's times, and returns its row of the table of arithmetic."""
    peers = {peer: python for peer in ("pfl", "blazefl") if (python := getattr(options, peer))}
    workload, results = WORKLOADS[name], defaultdict(list)
    simulators = ["hpcfl 1", ON_TORCH, "loop", "loop, tuned", "hpcfl 2"]
    simulators += (
        list(peers) if (workload.algorithm, workload.optimizer) == ("fedavg", "sgd") else []
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_data(workload, Path(scratch) / "data.npz")
        trial("hpcfl 1", name, Path(scratch), 0, "plain", peers)  # Builds the store.
        best = min(
            ("plain", "channels_last"),
            key=lambda layout: min(
                trial("loop, tuned", name, Path(scratch), min(options.rounds, 3), layout, peers)[
                    "seconds"
                ]
            ),
        )
        counted = trial(COUNTING, name, Path(scratch), options.rounds, "plain", peers)
        rates = []
        for _ in range(options.repeats):
            rates.append(matrix_product_rate())
            for simulator in simulators:
                layout = "plain" if simulator == "loop" else best
                results[simulator].append(
                    trial(simulator, name, Path(scratch), options.rounds, layout, peers)
                )
    # A trial's figure is its mean round, since cohorts differ in size but are the same for all.
    seconds = {k: [np.mean(t["seconds"]) for t in trials] for k, trials in results.items()}
    for simulator, trials in results.items():
        median, ours = np.median(seconds[simulator]), PAIRS.get(simulator)
        cells = [
            name,
            simulator,
            f"{median:.3f} ({min(seconds[simulator]):.3f}-{max(seconds[simulator]):.3f})",
            f"{median / np.median(seconds[ours]):.2f}x" if ours else "",
            f"{max(t['megabytes'] for t in trials):.0f}",
            f"{np.median([t['start_up'] for t in trials]):.1f}",
            f"{max(t['test_loss'] for t in trials):.3f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    work, limit = np.mean(counted["multiply_adds"]) / 1e9, np.median(rates) / 1e9
    rate = work / np.median(seconds["hpcfl 1"])
    return f"| {name} | {work:.2f} | {rate:.1f} | {limit:.1f} | {rate / limit:.0%} |"


def main() -> None:
    names = [*WORKLOADS, "main"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*DEFAULT, "main"], help=", ".join(names))
    parser.add_argument("--pfl", metavar="PYTHON", help="an interpreter that has pfl")
    parser.add_argument("--blazefl", metavar="PYTHON", help="an interpreter that has BlazeFL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    data = os.environ.get("HPCFL_TEST_DATA")
    parser.add_argument("--data", type=Path, default=data, help="a folder with mnist and mnist-m")
    parser.add_argument("--main", nargs="+", default=[], metavar="KEY=VALUE", help="its overrides")
    options = parser.parse_args()
    if options.rounds < 2 or set(options.workloads) - set(names):
        parser.error(f"give at least 2 rounds, and workloads among {', '.join(names)}")
    obstacle = library.obstacle()
    print(
        f"No native kernels: {obstacle}." if obstacle else f"Kernels: {library.instruction_set()}."
    )
    if workloads := [name for name in options.workloads if name != "main"]:
        print("Untrained, the test loss is 2.30.\n")
        print(
            "| Workload | Simulator | Seconds a round | hpcfl's lead | MB | Start-up | Test loss |"
        )
        print("|---|---|---|---|---|---|---|")
        rows = [compare(name, options) for name in workloads]
        print(
            "\nBillions of the plain loop's multiply-adds. hpcfl skips some, so it can pass 100%.\n"
        )
        print("| Workload | A round | hpcfl 1, a second | A matrix product, a second | Share |")
        print("|---|---|---|---|---|", *rows, sep="\n")
    if "main" in options.workloads:
        kernels = ["torch"] if obstacle else ["native", "torch"]
        time_main_job(options.data, kernels, options.main)


if __name__ == "__main__":
    main()
