"""How time and memory follow the population, the cohort, the rounds and the ranks.

Run it on an idle machine. Name sections to run only those.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from timeit import timeit

import numpy as np
from workloads import WORKLOADS, write_data

from hpcfl.cluster.launch import mpiexec

# A rank's program. It notes the peak resident memory after every round. Two runs that share a
# folder MEETING begin their rounds together.
RANK = """
import json, os, sys, tempfile, time
import hpcfl
from hpcfl.experiment import pretraining

peaks, run_round = [], pretraining.run_round

def noting(*arguments):
    if not peaks and (meeting := os.environ.get("MEETING")):
        tempfile.mkdtemp(dir=meeting)
        deadline = time.monotonic() + 120
        while len(os.listdir(meeting)) < 2:
            assert time.monotonic() < deadline, "the other run never began"
            time.sleep(0.001)
    outcome = run_round(*arguments)
    with open("/proc/self/status") as status:  # ru_maxrss would include the parent's peak.
        peaks.append(int(status.read().split("VmHWM:")[1].split()[0]) / 1024)
    return outcome

pretraining.run_round = noting
hpcfl.run(*sys.argv[2:], out=sys.argv[1])
os.write(1, f"PEAKS {json.dumps(peaks)}".encode())
"""
COMMON = "partition.scheme=given client.batch_size=10 evaluate.every=0 engine.threads=1"


class Measured:
    """One run in processes of its own, on a store that was built beforehand."""

    def __init__(self, data: Path, settings: str, ranks: int = 1, meeting: str = "") -> None:
        out = Path(tempfile.mkdtemp(dir=data.parent))
        options = [f"source.dataset={data}", *COMMON.split(), *settings.split()]
        environment = {**os.environ, "HPCFL_HOME": str(data.parent), "MEETING": meeting}
        if ranks > (os.cpu_count() or 1):
            environment["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
        launcher = [mpiexec(), "-n", str(ranks)] if ranks > 1 else []
        how = {"env": environment, "stdout": subprocess.PIPE, "text": True, "check": True}
        if not data.with_suffix(".built").exists():
            subprocess.run([sys.executable, "-m", "hpcfl", "data", "prepare", *options], **how)
            data.with_suffix(".built").touch()
        shown = subprocess.run([*launcher, sys.executable, "-c", RANK, out, *options], **how).stdout
        self.peaks = np.max([json.loads(p) for p in re.findall(r"PEAKS (\[.*?\])", shown)], axis=0)
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        self.seconds = float(np.median([row["seconds"] for row in rows[1:]]))
        times = json.loads((out / "result.json").read_text())["time"]
        self.breakdown = {name: seconds / len(rows) for name, seconds in times.items()}
        self.model = (out / "model.safetensors").read_bytes()

    def __str__(self) -> str:
        return f"{self.seconds:.4f} s a round, {self.peaks[-1]:.0f} MB"


def rows_of_features(folder: Path, clients: int, samples: int = 20) -> Path:
    path, rng, count = folder / f"{clients}.npz", np.random.default_rng(0), clients * samples
    if not path.exists():
        x, y = rng.random((count, 16), np.float32), rng.integers(0, 10, count, np.uint8)
        owners = np.arange(count, dtype=np.int32) // samples
        np.savez(path, x_train=x, y_train=y, client_train=owners, x_test=x[:99], y_test=y[:99])
    return path


def device_data(folder: Path) -> Path:
    if not (folder / "device.npz").exists():
        write_data(WORKLOADS["device"], folder / "device.npz")
    return folder / "device.npz"


def population(folder: Path) -> None:
    print("An MLP 16-200-200-10, 20 samples a client, a cohort of 500:")
    for clients in (1000, 1_000_000):
        settings = f"rounds=40 server.participation={500 / clients}"
        print(f"  {clients} clients: {Measured(rows_of_features(folder, clients), settings)}")


def cohort(folder: Path) -> None:
    print("The device workload in stacks of 10:")
    for size in (10, 100, 1000):
        settings = f"model=lenet rounds=3 engine.stack_size=10 server.participation={size / 1000}"
        print(f"  a cohort of {size}: {Measured(device_data(folder), settings)}")


def rounds(folder: Path) -> None:
    settings = "model=lenet algorithm=fedgtst rounds=200 server.participation=0.01"
    peaks = Measured(device_data(folder), settings).peaks
    shown = ", ".join(f"{peaks[number - 1]:.0f} after {number}" for number in (10, 50, 100, 200))
    print(f"FedGTST with LeNet and a cohort of 10. Peak MB by round: {shown}")


def states(folder: Path) -> None:
    print("SCAFFOLD, 45,610 parameters (0.17 MB a control), 100,000 clients, 100 a round:")
    for ranks in (1, 2):
        settings = "algorithm=scaffold rounds=30 server.participation=0.001"
        peaks = Measured(rows_of_features(folder, 100_000), settings, ranks).peaks
        early, late = peaks[9], peaks[29]
        print(f"  {ranks} rank(s): {early:.0f} MB after 10 rounds, {late - early:.0f} more by 30")


def side_by_side(data: Path, settings: str) -> float:
    """The slower of two one-rank runs at once: what the machine gives processes that never talk."""
    meeting = tempfile.mkdtemp(dir=data.parent)
    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(lambda _: Measured(data, settings, 1, meeting).seconds, range(2)))


def efficiency(folder: Path, rounds: int = 20, repeats: int = 3) -> None:
    data, settings = device_data(folder), f"model=lenet rounds={rounds} server.participation=0.1"
    trials = []
    for _ in range(repeats):
        alone, together = Measured(data, settings), Measured(data, settings, 2)
        both = side_by_side(data, settings)
        halves = side_by_side(data, f"{settings} server.participation=0.05")
        trials.append([alone.seconds, together.seconds, both, halves])
    one, two, both, halves = np.median(trials, axis=0)
    print(f"The device workload: {one:.3f} s on 1 rank, {two:.3f} s on 2: {one / two / 2:.0%}")
    print(f"  two independent runs at once: {both:.3f} s, so the machine keeps {one / both:.0%}")
    print(f"  and of that, two ranks keep {both / two / 2:.0%}")
    print(f"  two independent runs of half the cohort: {halves:.3f} s: {one / halves / 2:.0%}")
    breakdown = together.breakdown
    print("  on 2, ms a round:", {name: round(1000 * s, 2) for name, s in breakdown.items()})
    project(breakdown["training"] + breakdown["data"])


def project(seconds_for_fifty: float) -> None:
    """Each rank keeps 50 clients. Collectives: recursive halving and doubling (Rabenseifner)."""
    from hpcfl.engine.options import ServerOptions
    from hpcfl.engine.plan import place
    from hpcfl.engine.planning import draw_cohort
    from hpcfl.parts.samplers import Population, Sampler

    latency, bandwidth, parameters, sizes = 2e-6, 12.5e9, 62_006, np.full(1_000_000, 50)
    print("Projected, not measured: 50 clients a rank, 2 us latency, 12.5 GB/s")
    for ranks in (2, 32, 1024):

        def plan(ranks=ranks):
            population = Population(1, sizes, np.random.default_rng(0), {}, {})
            cohort = draw_cohort(
                Sampler(), population, ServerOptions(participation=50e-6 * ranks), 0
            )
            return place(cohort, sizes[cohort], sizes[cohort], 25, ranks)

        planning = timeit(plan, number=5) / 5
        network = 5 * np.log2(ranks) * latency + 2 * 8 * (parameters + 50 * ranks) / bandwidth
        share = seconds_for_fifty / (seconds_for_fifty + planning + network)
        print(
            f"  {ranks} ranks: planning {1000 * planning:.1f} ms (measured), "
            f"network {1000 * network:.2f} ms, {share:.0%} efficient"
        )


def many(folder: Path) -> None:
    settings = "model=lenet algorithm=fedgtst rounds=2 server.participation=0.1 engine.stack_size=3"
    settings += " engine.kernels=torch"
    models = [Measured(device_data(folder), settings, ranks).model for ranks in (1, 32)]
    print(f"32 ranks give the same bits as one: {models[0] == models[1]}")


def run_sections(description: str, *functions: Callable[[Path], None]) -> None:
    """Those that the command line names, or else all. They share a scratch folder."""
    sections = {f.__name__: f for f in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", default=list(sections))
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().sections:
            sections[name](Path(scratch))


if __name__ == "__main__":
    run_sections(__doc__, population, cohort, rounds, states, many, efficiency)
