"""Time and memory of preparing large tables: python benchmarks/tables.py

Needs about 12 GB in the temporary folder. Each store is built by `hpcfl data prepare`, in a
process of its own. The times are less that of the same command on a table of 1,000 rows, which is
mostly the start of Python and torch. The memory is the whole process's peak.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

BATCH = 50_000
CLINICAL = ["source.missing=impute", "input.standardise=true", "partition.scheme=given"]


def batches(rows: int, kind: str) -> Iterator[pa.Table]:
    """50 columns. `clinical` has 100 hospitals, five columns of text, and gaps in ten."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, BATCH):
        count = min(BATCH, rows - start)
        columns = {f"x{k}": pa.array(rng.normal(size=count).round(4)) for k in range(49)}
        columns["label"] = pa.array(rng.choice(["readmitted", "not readmitted"], count))
        if kind == "clinical":
            for k in range(5):
                columns[f"x{k}"] = pa.array(rng.choice(["low", "normal", "high", "?"], count))
            for k in range(5, 15):
                gaps = rng.random(count) < 0.1
                columns[f"x{k}"] = pa.array(columns[f"x{k}"].to_numpy(), mask=gaps)
            del columns["x48"]
            columns["client"] = pa.array(rng.choice([f"hospital {k}" for k in range(100)], count))
        if kind == "names":
            columns["x0"] = pa.array([f"patient {start + k}" for k in range(count)])
        yield pa.table(columns)


def write(path: Path, rows: int, kind: str) -> Path:
    schema = next(batches(1, kind)).schema
    writer = pyarrow.parquet.ParquetWriter if path.suffix == ".parquet" else pyarrow.csv.CSVWriter
    with writer(path, schema) as file:
        for batch in batches(rows, kind):
            file.write_table(batch)
    return path


def prepare(name: str, rows: int, kind: str) -> tuple[float, float, str]:
    """Seconds, peak MB, and the error if there is one."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as said:
        path = write(Path(home, name), rows, kind)
        command = [sys.executable, "-m", "hpcfl", "data", "prepare", f"source={path}"]
        command += CLINICAL if kind == "clinical" else []
        environment, start = os.environ | {"HPCFL_HOME": home}, time.perf_counter()
        child = subprocess.Popen(command, env=environment, stdout=said, stderr=said)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        said.seek(0)
        return seconds, usage.ru_maxrss * 1024 / 1e6, said.readlines()[-1] if status else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    rows = parser.parse_args().rows
    start = min(prepare("t.csv", 1_000, "numbers")[0] for _ in range(3))
    print(f"starting takes {start:.1f} s\n{'':24} {'rows':>10} {'seconds':>8} {'peak MB':>8}")
    for name, kind in [("t.csv", "numbers"), ("t.csv", "clinical"), ("t.parquet", "clinical")]:
        for count in (rows // 10, rows):
            seconds, peak, error = prepare(name, count, kind)
            title = f"{name[2:]}, {kind}"
            print(f"{title:24} {count:10,} {seconds - start:8.1f} {peak:8.0f} {error}", flush=True)
    seconds, peak, error = prepare("t.csv", rows // 5, "names")
    print(f"{'csv, names':24} {rows // 5:10,} {seconds - start:8.1f} {peak:8.0f} {error}")


if __name__ == "__main__":
    main()
