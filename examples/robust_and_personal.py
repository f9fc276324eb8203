"""On real MNIST: the median against faulty clients, and personal heads against FedAvg.

python examples/robust_and_personal.py MNIST_FOLDER runs/robust-and-personal
"""

import sys
from pathlib import Path

import hpcfl

COMMON = {
    "rounds": 30,
    "model": {"name": "mlp"},
    "partition": {"clients": 100},
    "client": {"lr": 0.1, "batch_size": 50},
    "server": {"participation": 0.25},
    "evaluate": {"every": 0},
}
FAULTY = 'client.transforms=[{name="flip", share=0.2, scale=10.0}]'
SKEWED = ("partition.scheme=classes", "partition.classes_per_client=2", "partition.test_share=0.2")


def main(root, out):
    def result(name, *overrides):
        source = {"dataset": "mnist", "root": root}
        return hpcfl.run(COMMON, *overrides, source=source, out=Path(out, name)).result

    lines = ["", f"{'test accuracy':22}{'clean':>10}{'faulty':>10}"]
    for aggregator in ("mean", "median"):
        line = f"{aggregator:22}"
        for name, faults in (("clean", ()), ("faulty", (FAULTY,))):
            try:
                found = result(f"{aggregator}-{name}", f"server.aggregator={aggregator}", *faults)
                line += f"{found['source_accuracy']:10.1%}"
            except hpcfl.DivergedError:
                line += f"{'diverged':>10}"
        lines.append(line)

    figures = ("mean", "std", "worst")
    lines += ["", f"{'on own test data':22}" + "".join(f"{name:>10}" for name in figures)]
    for algorithm in ("fedavg", "fedper", "alone"):
        found = result(algorithm, f"algorithm={algorithm}", *SKEWED)
        scores = (found[f"client_accuracy_{name}"] for name in figures)
        lines.append(f"{algorithm:22}" + "".join(f"{score:10.1%}" for score in scores))
    print("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
