"""What checkpoints cost with the default settings: `python benchmarks/checkpoint_cost.py`.

Each case is a run of LeNet on random 28x28 images. Its `saving` time covers the metrics and the
one checkpoint at its end. A longer run saves once in ten minutes, so a short one is the worst case.
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np

import hpcfl

CASES = {
    "fedavg, 100 clients": ["algorithm=fedavg"],
    "fedgtst, 100 clients": ["algorithm=fedgtst"],
    "scaffold, 100 clients with state": ["algorithm=scaffold"],
    "scaffold, 1,000 clients with state": ["algorithm=scaffold", "partition.clients=1000"],
}
COMMON = ["model=lenet", "partition.scheme=iid", "partition.clients=100", "engine.threads=1"]
COMMON += ["rounds=60", "server.participation=0.1", "client.batch_size=10", "client.lr=0.01"]


def main() -> None:
    rng, source = np.random.default_rng(0), {}
    for split, size in (("train", 20_000), ("test", 500)):
        source[f"x_{split}"] = rng.integers(0, 256, (size, 28, 28), np.uint8)
        source[f"y_{split}"] = rng.integers(0, 10, size)
    print(f"{'':36}{'run':>8}{'saving':>10}{'share':>8}{'of 10 min':>11}{'size':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HPCFL_HOME"] = scratch
        for number, (name, overrides) in enumerate(CASES.items()):
            out = Path(scratch, str(number))
            with contextlib.redirect_stdout(io.StringIO()):
                time = hpcfl.run(*COMMON, *overrides, source=source, out=out).result["time"]
            total, saving = sum(time.values()), time["saving"]
            size = sum(path.stat().st_size for path in out.glob("checkpoints/*/*")) / 1e6
            print(
                f"{name:36}{total:6.1f} s{saving:8.3f} s{saving / total:8.2%}"
                f"{saving / 600:11.3%}{size:7.1f} MB"
            )


if __name__ == "__main__":
    main()
