"""Seeded runs whose results are on record, and the script that records them.

    PYTHONPATH=tests python -m recorded.cases

They use only the public interface, so any later hpcfl can run them. Record again only for a
change that is meant to move results, in the commit that makes it.
"""

import contextlib
import hashlib
import io
import json
import os
import platform
import tempfile
from pathlib import Path

import numpy as np
import torch
from methods import problems
from recorded import hooks
from safetensors.torch import load_file

import hpcfl

HERE = Path(__file__).parent
RESULTS, EXAMPLES = HERE / "results.json", HERE.parents[1] / "examples"
SIZES = (*problems.SIZES, 40, 31, 6)

COMMON = {
    "rounds": 3,
    "seed": 5,
    "source": problems.classes(sizes=SIZES),
    "partition": {"scheme": "given"},
    "model": {"name": "mlp", "hidden": [12]},
    "client": {"batch_size": 4, "lr": 0.05},
    "server": {"participation": 0.7},
    "evaluate": {"every": 2},
    "finetune": {"epochs": 2},
    "engine": {"device": "cpu", "threads": 1, "stack_size": 3, "kernels": "torch"},
}
IMAGES = {"source": problems.classes((3, 8, 8), SIZES) | {"images": True}}
MODELS = {
    "stacked": {"model": problems.dropping},
    "unstacked": {"model": problems.dropping_and_mixing},
    "wide": {"model": {"name": "mlp", "hidden": [96, 96]}, "client": {"steps": 2}},
    "lenet": IMAGES | {"model": {"name": "lenet", "dropout": 0.2}, "client": {"lr": 0.01}},
}
ALGORITHMS = {
    **{name: name for name in ("fedavg", "fedsr", "fediir", "scaffold", "fedprox", "fednova")},
    **{name: name for name in ("fedsam", "fedper", "alone")},
    "fedgtst": {"name": "fedgtst", "xi": 0.01, "standard_share": 0.4},
}
TARGET = problems.classes(sizes=(30, 30)) | {"validation": 0.2}
VALIDATED = {"source": COMMON["source"] | {"validation": 0.2}}
READINGS = f"{EXAMPLES}/fedgtst_readings.py:FedGTST"

CASES = {
    **{
        f"{name} {kind}": model | {"algorithm": algorithm}
        for name, algorithm in ALGORITHMS.items()
        for kind, model in MODELS.items()
    },
    "fedbn stacked": MODELS["stacked"] | {"algorithm": "fedbn"},
    "fedbn unstacked": MODELS["unstacked"] | {"algorithm": "fedbn"},
    "fedgtst standard": {"algorithm": ALGORITHMS["fedgtst"] | {"guide": "standard"}},
    "fedgtst adam": MODELS["lenet"]
    | {"algorithm": "fedgtst", "client": {"optimizer": "adam", "lr": 0.01}},
    "linear": {"model": "linear"},
    "frozen": {"model": problems.frozen},
    "cnn with groups": IMAGES | {"model": {"name": "cnn", "norm": "group"}, "rounds": 2},
    "convolutions with statistics": {
        "model": problems.convolutional,
        "source": problems.classes((3, 6, 6), SIZES),
    },
    "augmented": IMAGES | {"model": "lenet", "input": {"crop": 1, "flip": True, "mean": 0.1}},
    "stacks of one": MODELS["wide"] | {"engine": {"stack_size": 1}},
    "automatic stacks": MODELS["wide"] | {"engine": {"stack_size": "auto"}},
    "float64": MODELS["stacked"] | {"engine": {"precision": "float64"}},
    "bfloat16": MODELS["stacked"] | {"engine": {"precision": "bfloat16"}},
    "client momentum": {"client": {"momentum": 0.9, "epochs": 2, "schedule": "cosine"}},
    "client adam": {"client": {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.01}},
    "client decay": MODELS["wide"] | {"client": {"weight_decay": 0.01, "batch_size": "full"}},
    "client clipping": {"client": {"clip_norm": 0.5, "schedule": "step", "decay_every": 1}},
    "server momentum": {"server": {"momentum": 0.9, "weighting": "uniform"}},
    **{f"server {name}": {"server": {"optimizer": name}} for name in ("adam", "yogi", "adagrad")},
    **{name: {"loss": {"adjustment": name}} for name in ("logit", "fedlc", "fedrs")},
    "shared prior": {"loss": {"adjustment": "logit", "tau": 0.5, "share_prior": True}},
    "shared prior, personal head": {
        "loss": {"adjustment": "logit", "share_prior": True},
        "algorithm": "fedper",
    },
    "regression": {"task": "regression", "source": problems.lines()},
    **{f"sampler {name}": {"server": {"sampler": name}} for name in ("size", "power")},
    "empty rounds": {"server": {"dropout": 0.85}, "algorithm": "scaffold", "rounds": 8},
    **{name: {"client": {"transforms": [name]}} for name in ("clip", "topk", "quantise", "flip")},
    **{
        name: {"server": {"aggregator": table}, "model": {"name": "mlp", "hidden": [900]}}
        for name, table in {
            "median": "median",
            "trimmed": {"name": "trimmed", "share": 0.2},
        }.items()
    },
    "gradient statistics": {"evaluate": {"gradient_statistics": True}, "algorithm": "fedper"},
    "early stopping": VALIDATED | {"evaluate": {"every": 1, "patience": 2}, "rounds": 12},
    "head": {"target": TARGET, "evaluate": {"probe_every": 2}, "finetune": {"shots": 2}},
    "full": MODELS["stacked"] | {"target": TARGET, "finetune": {"mode": "full"}},
    **{
        f"partition {scheme}": {"source": {"dataset": "digits"}, "rounds": 1}
        | {"partition": {"scheme": scheme, "test_share": 0.2}, "client": {"steps": 2}}
        for scheme in ("iid", "classes", "dirichlet", "shards", "quantity")
    },
    "example algorithm": MODELS["lenet"] | {"algorithm": f"{EXAMPLES}/algorithm.py:Distil"},
    "example reading": {"algorithm": {"name": READINGS, "reading": "penalty-in-norm"}},
    "example personal": {"algorithm": f"{EXAMPLES}/personal.py:LocalFeatures"},
    "example model": IMAGES | {"model": f"{EXAMPLES}/model.py:build"},
    "example attention": IMAGES | {"model": f"{EXAMPLES}/attention.py:build", "rounds": 1},
    "example task": {"task": f"{EXAMPLES}/task.py:Focal"},
    "example sampler": {"server": {"sampler": f"{EXAMPLES}/sampler.py:LongestWait"}},
    "example transform": {"client": {"transforms": [f"{EXAMPLES}/transform.py:Signs"]}},
    "example aggregator": {"server": {"aggregator": f"{EXAMPLES}/aggregator.py:Krum"}},
    "draws in every hook": {
        "algorithm": hooks.Drawing(),
        "server": {"sampler": hooks.DrawingSampler(), "aggregator": hooks.DrawingAggregator()},
    },
    "state assigned in steps": MODELS["stacked"] | {"algorithm": hooks.Counting()},
    "only logging": MODELS["wide"] | {"algorithm": hooks.Logging()},
}
EXTENDED = {
    "resumed": MODELS["stacked"]
    | {
        "algorithm": "scaffold",
        "client": {"transforms": ["topk"]},
        "server": {"optimizer": "yogi", "sampler": "power"},
    },
    "resumed personal": MODELS["unstacked"] | {"algorithm": "fedsr"},
    "resumed fedgtst": MODELS["lenet"] | {"algorithm": ALGORITHMS["fedgtst"]},
}
"""These finish after one round, and are then extended from their checkpoints."""
CASES |= EXTENDED


def run(name, out):
    options = COMMON | CASES[name]
    for table in ("client", "server", "evaluate", "finetune", "engine"):
        options[table] = COMMON[table] | options[table]
    if name in EXTENDED:
        hpcfl.run(out=out, **options | {"rounds": 1})
    return hpcfl.run(out=out, **options)


def summary(run):
    """`bits` changes with any bit of a weight or a measure. `values` serve on other hardware."""
    weights = {
        f"{file.name} {name}": tensor.double().numpy().ravel()
        for file in sorted(run.path.glob("*.safetensors"))
        for name, tensor in sorted(load_file(file).items())
    }
    rows = [{k: v for k, v in row.items() if k != "seconds"} for row in run.metrics]
    scores = {k: v for k, v in run.result.items() if v is None or isinstance(v, int | float)}
    flat = np.concatenate(list(weights.values()))
    measures = json.dumps([list(weights), rows, scores], sort_keys=True).encode()
    return {
        "store": run.record["data"]["source"],
        "bits": hashlib.sha256(flat.tobytes() + measures).hexdigest()[:16],
        "values": [
            float(np.linalg.norm(flat)),
            float(flat @ np.sin(np.arange(len(flat))) / np.linalg.norm(flat)),
            next(row["train_loss"] for row in reversed(rows) if row["clients"]),
            scores["source_loss"],
        ],
    }


def machine():
    """All that the low bits depend on, besides hpcfl."""
    cpu = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    kept = ("vendor_id", "cpu family", "model\t", "CPU part")
    lines = sorted({" ".join(line.split()) for line in cpu.splitlines() if line.startswith(kept)})
    versions = f"torch {torch.__version__}", f"numpy {np.__version__}"
    return ", ".join([*lines, torch.backends.cpu.get_cpu_capability(), *versions])


def record():
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        os.environ["HPCFL_HOME"] = scratch
        found = {name: summary(run(name, Path(scratch, name))) for name in CASES}
    entries = {"machine": machine()} | found
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
