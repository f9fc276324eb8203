"""hpcfl with its default settings, on one thread a rank."""

import os
import time

from workloads import MEAN, STANDARD_SHARE, STD, XI, Trial

import hpcfl

trial = Trial()
workload = trial.workload
options = {"xi": XI, "standard_share": STANDARD_SHARE} if workload.algorithm == "fedgtst" else {}
run = hpcfl.run(
    out=os.environ["BENCH_OUT"],
    rounds=trial.rounds,
    source={"dataset": trial.data},
    partition={"scheme": "given"},
    input={"mean": MEAN, "std": STD},
    model=workload.model,
    algorithm={"name": workload.algorithm, **options},
    client={"optimizer": workload.optimizer, "lr": workload.lr, "batch_size": workload.batch},
    server={"participation": workload.cohort / workload.clients},
    evaluate={"every": 0},
    engine={"threads": 1, "device": "cpu", "kernels": os.environ.get("BENCH_KERNELS", "auto")},
)
# The rounds are laid back from the end, so start-up includes the last evaluation and save.
trial.marks = [time.time()]
for row in reversed(run.metrics):
    trial.marks.insert(0, trial.marks[0] - row["seconds"])
trial.report(run.model())
