"""How long `hpcfl status` takes on 1,000 runs: `python benchmarks/status_time.py`.

One real run of the demo is copied, with its metrics stretched to 1,000 rounds. A third of the
copies are finished, a third running and a third killed. Python's start is part of the time.
"""

import contextlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hpcfl
from hpcfl.runs.claims import Claim

RUNS = ROUNDS = 1000


def fill(out: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        hpcfl.sweep("demo", "rounds=1", "engine.threads=1", out=out)
    ledger = json.loads((out / "sweep.json").read_text())
    entry = ledger["runs"].pop()
    model = hpcfl.load(out / entry["folder"])
    rows = "".join(json.dumps(model.metrics[0] | {"round": n + 1}) + "\n" for n in range(ROUNDS))
    for seed in range(RUNS):
        folder = out / f"runs/{seed}"
        folder.mkdir()
        (folder / "metrics.jsonl").write_text(rows)
        for name in ("config.toml", "run.json", "result.json")[: 2 if seed % 3 else 3]:
            shutil.copy(model.path / name, folder)
        if seed % 3 == 1:
            Claim(folder).take()
        config = entry["config"] | {"rounds": ROUNDS}
        own = {"folder": f"runs/{seed}", "options": {"seed": seed}, "config": config}
        ledger["runs"].append(entry | own)
    (out / "sweep.json").write_text(json.dumps(ledger, indent=2))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HPCFL_HOME"] = scratch
        fill(out := Path(scratch, "sweep"))
        command, times = [sys.executable, "-m", "hpcfl", "status", str(out)], []
        for _ in range(5):
            began = time.perf_counter()
            shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            times.append(time.perf_counter() - began)
    print(shown.splitlines()[-1])
    print(f"median of 5: {statistics.median(times):.2f} s; slowest: {max(times):.2f} s")


if __name__ == "__main__":
    main()
