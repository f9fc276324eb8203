"""Seconds a round for hpcfl, a plain PyTorch loop, pfl and BlazeFL. Run it on an idle machine.

`make bench` installs the peers and runs this. Round 1 is a warm-up and is not counted.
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

import numpy as np
from workloads import WORKLOADS, write_data

from hpcfl.cluster.launch import mpiexec

HERE = Path(__file__).resolve().parent
# hpcfl tunes glibc's allocator and the memory layout for itself, so the others get the same.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_MAX_": "0"}
PAIRS = {"loop": "hpcfl 1", "loop, tuned": "hpcfl 1", "pfl": "hpcfl 2", "blazefl": "hpcfl 2"}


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
    }


def compare(name: str, options: argparse.Namespace) -> None:
    peers = {peer: python for peer in ("pfl", "blazefl") if (python := getattr(options, peer))}
    workload, results = WORKLOADS[name], defaultdict(list)
    simulators = ["hpcfl 1", "loop", "loop, tuned", "hpcfl 2"]
    simulators += list(peers) if workload.algorithm == "fedavg" else []
    with tempfile.TemporaryDirectory() as scratch:
        write_data(workload, Path(scratch) / "data.npz")
        trial("hpcfl 1", name, Path(scratch), 0, "plain", peers)  # Builds the store.
        best = min(
            ("plain", "channels_last"),
            key=lambda layout: min(
                trial("loop, tuned", name, Path(scratch), 3, layout, peers)["seconds"]
            ),
        )
        for _ in range(options.repeats):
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--pfl", metavar="PYTHON", help="an interpreter that has pfl")
    parser.add_argument("--blazefl", metavar="PYTHON", help="an interpreter that has BlazeFL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("Untrained, the test loss is 2.30.\n")
    print("| Workload | Simulator | Seconds a round | hpcfl's lead | MB | Start-up | Test loss |")
    print("|---|---|---|---|---|---|---|")
    for name in options.workloads:
        compare(name, options)


if __name__ == "__main__":
    main()
