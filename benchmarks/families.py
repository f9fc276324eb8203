"""Models that vmap stacks, against a plain PyTorch loop, on one core. Run it on an idle machine.

It gives the seconds of a round, and the operations that a round launches, views apart. On a GPU
each of those is a kernel launch, which is what small models wait for. `lora` downloads MiniLM.
"""

import argparse
import contextlib
import io
import os
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import hpcfl
from hpcfl.keys import generator
from hpcfl.memory import keep_freed_blocks

CLASSES, LR = 10, 0.01


@dataclass(frozen=True)
class Workload:
    model: dict
    shape: tuple[int, ...]
    vocabulary: int | None = None
    """With it the samples are texts, of log-normal lengths around `usual`."""
    usual: int = 0
    clients: int = 200
    cohort: int = 32
    samples: int = 16
    batch: int = 4
    options: dict = field(default_factory=dict)


MINILM = {"name": "hf:sentence-transformers/all-MiniLM-L6-v2", "lora": {"rank": 8}}
WORKLOADS = {
    "lora": Workload(MINILM, (64,), 30_000, usual=13, samples=8),
    "cnn1d": Workload({"name": "cnn1d"}, (3, 64)),
    "transformer": Workload({"name": "transformer"}, (64,), 80, usual=13),
    "lstm": Workload({"name": "lstm"}, (64,), 80, usual=13),
}
DEFAULT = list(WORKLOADS)
"""The others have larger clients, to show that stacking loses nothing there."""
_LARGER = {"clients": 20, "cohort": 8, "samples": 64, "batch": 32}
WORKLOADS |= {
    "lora-32": Workload(MINILM, (64,), 30_000, 13, **_LARGER | {"cohort": 4, "samples": 32}),
    "cnn1d-32": Workload({"name": "cnn1d"}, (9, 128), **_LARGER),
    "transformer-32": Workload({"name": "transformer"}, (80,), 80, 50, **_LARGER),
    "lstm-32": Workload({"name": "lstm", "width": 256, "layers": 2}, (80,), 80, 50, **_LARGER),
    "unet": Workload(
        {"name": "unet"}, (3, 32, 32), cohort=8, samples=8, options={"task": "segmentation"}
    ),
}


def make_data(workload: Workload) -> dict[str, np.ndarray]:
    rng, count = np.random.default_rng(0), workload.clients * workload.samples + 8
    sides = workload.shape[1:] if workload.options.get("task") == "segmentation" else ()
    arrays = {"y": rng.integers(0, CLASSES, (count, *sides))}
    if workload.vocabulary:
        lengths = rng.lognormal(np.log(workload.usual), 0.4, count).round().astype(int)
        arrays["length"] = lengths.clip(2, workload.shape[0])
        x = rng.integers(1, workload.vocabulary, (count, *workload.shape))
        arrays["x"] = x * (np.arange(workload.shape[0]) < arrays["length"][:, None])
    else:
        arrays["x"] = rng.normal(size=(count, *workload.shape)).astype(np.float32)
    data = {"client_train": np.arange(count - 8) // workload.samples}
    data |= {f"{name}_train": array[:-8] for name, array in arrays.items()}
    return data | {f"{name}_test": array[-8:] for name, array in arrays.items()}


def with_hpcfl(workload: Workload, data: dict, out: Path, rounds: int, **engine) -> hpcfl.Run:
    with contextlib.redirect_stdout(io.StringIO()):
        return hpcfl.run(
            out=tempfile.mkdtemp(dir=out),
            rounds=rounds,
            source=data | ({"text": "x"} if workload.vocabulary else {}),
            partition={"scheme": "given"},
            model=workload.model,
            client={"lr": LR, "batch_size": workload.batch},
            server={"participation": workload.cohort / workload.clients},
            evaluate={"every": 0},
            engine={"threads": 1, "device": "cpu", **engine},
            **workload.options,
        )


def plain_round(workload: Workload, data: dict, model: torch.nn.Module, number: int) -> None:
    """On the clients that hpcfl draws, in its batches, each padded only to its own longest."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    start = [p.detach().clone() for p in parameters]
    mean = [torch.zeros_like(p) for p in parameters]
    arrays = {k[:-6]: torch.from_numpy(v) for k, v in data.items() if k.endswith("_train")}
    for client in generator(0, "cohort", number).choice(workload.clients, workload.cohort, False):
        order = generator(0, "batches", number, int(client)).permutation(workload.samples)
        with torch.no_grad():
            torch._foreach_copy_(parameters, start)
        for rows in torch.from_numpy(order + client * workload.samples).split(workload.batch):
            x = arrays["x"][rows]
            if not workload.vocabulary:
                output = model(x)
            else:
                lengths = arrays["length"][rows]
                x = x[:, : lengths.max()]
                from_hub = hasattr(model, "config")
                output = model(x, attention_mask=x != 0).logits if from_hub else model(x, lengths)
            gradient = torch.autograd.grad(cross_entropy(output, arrays["y"][rows]), parameters)
            with torch.no_grad():
                torch._foreach_add_(parameters, gradient, alpha=-LR)
        with torch.no_grad():
            torch._foreach_add_(mean, parameters, alpha=1 / workload.cohort)
    with torch.no_grad():
        torch._foreach_copy_(parameters, mean)


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not (function.is_view or function is torch.ops.aten._unsafe_view.default)
        return function(*args, **kwargs or {})


def operations(work) -> int:
    with Counting() as counting:
        work()
    return counting.count


def compare(name: str, options: argparse.Namespace, out: Path) -> None:
    workload, rounds = WORKLOADS[name], options.rounds
    data, seconds = make_data(workload), {"hpcfl": [], "loop": []}
    for _ in range(options.repeats):  # By turns, since a machine's speed drifts.
        run = with_hpcfl(workload, data, out, rounds, runner=options.runner)
        seconds["hpcfl"].append(np.mean([row["seconds"] for row in run.metrics[1:]]))
        model, marks = run.model().train(), []
        for number in range(1, rounds + 1):
            plain_round(workload, data, model, number)
            marks.append(time.perf_counter())
        seconds["loop"].append(np.diff(marks).mean())
    engine = run.config["engine"]
    # On torch's kernels, as on a GPU. The difference of two runs leaves their start and end out.
    settings = {"kernels": "torch", "stack_size": workload.cohort, "runner": engine["runner"]}
    one, two = (
        operations(lambda n=n: with_hpcfl(workload, data, out, n, **settings)) for n in (1, 2)
    )
    theirs = operations(lambda: plain_round(workload, data, model, 2))
    cells = [
        name,
        f"{engine['runner']}, {engine['stack_size']}",
        *(f"{np.median(s):.3f} ({min(s):.3f}-{max(s):.3f})" for s in seconds.values()),
        f"{np.median(seconds['loop']) / np.median(seconds['hpcfl']):.2f}x",
        f"{two - one:,} of {theirs:,} ({(two - one) / theirs:.0%})",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT, help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--runner", default="auto", help="engine.runner")
    options = parser.parse_args()
    if options.rounds < 2 or set(options.workloads) - set(WORKLOADS):
        parser.error(f"give at least 2 rounds, and workloads among {', '.join(WORKLOADS)}")
    torch.set_num_threads(1)
    keep_freed_blocks()  # hpcfl tunes the allocator for itself, so the loop gets the same.
    print("| Workload | Runner, stack | hpcfl, seconds | Loop, seconds | Lead | Operations |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HPCFL_HOME"] = scratch
        for name in options.workloads:
            compare(name, options, Path(scratch))


if __name__ == "__main__":
    main()
