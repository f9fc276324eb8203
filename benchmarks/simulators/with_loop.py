"""A tight plain PyTorch loop: one module, no DataLoader, no optimiser for SGD, a running sum.

With BENCH_COUNT set it counts its arithmetic, and its times mean nothing.
"""

import contextlib
import math
import os

import torch
from torch.nn.functional import cross_entropy
from workloads import STANDARD_SHARE, XI, Trial

torch.set_num_threads(1)
trial = Trial()
model, read = trial.load()
parameters = list(model.parameters())
state = [t for t in model.state_dict().values() if t.is_floating_point()]
size, guided = trial.workload.batch, trial.workload.algorithm == "fedgtst"
lr, adaptive = trial.workload.lr, trial.workload.optimizer == "adam"


def norm(tensors):
    return torch.stack([torch.linalg.vector_norm(t) for t in tensors]).norm()


def train(start, x, y, guide):
    torch._foreach_copy_(state, start)
    adam = torch.optim.Adam(parameters, lr, fused=True) if adaptive else None
    for inputs, labels in zip(x.split(size), y.split(size), strict=True):
        loss = cross_entropy(model(inputs), labels)
        if guide is not None:
            gradient = torch.autograd.grad(loss, parameters, create_graph=True)
            loss = loss + XI * (norm(gradient) - guide) ** 2
        if adam:
            loss.backward()
            adam.step()
            adam.zero_grad()
            continue
        gradient = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradient, alpha=-lr)


def measure(x, y):
    return float(norm(torch.autograd.grad(cross_entropy(model(x), y), parameters)))


def run_round(cohort, guide):
    norms, samples = [], trial.sizes[cohort].sum()
    start, mean = [t.clone() for t in state], [torch.zeros_like(t) for t in state]
    for place, client in enumerate(cohort):
        x, y = read(client)
        if guided and place < math.ceil(STANDARD_SHARE * len(cohort)):
            train(start, x, y, None)
            norms.append(measure(x, y))
        train(start, x, y, guide)
        if guided:
            norms.append(measure(x, y))
        torch._foreach_add_(mean, state, alpha=len(y) / samples)
    torch._foreach_copy_(state, mean)
    return max(norms, default=None)


@contextlib.contextmanager
def counting():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        yield
    multiply_adds.append(counter.get_total_flops() // 2)


guide, multiply_adds = None, []
trial.mark()
for number in range(1, trial.rounds + 1):
    with counting() if os.environ.get("BENCH_COUNT") else contextlib.nullcontext():
        guide = run_round(trial.cohort(number), guide)
    trial.mark()
trial.report(model, multiply_adds=multiply_adds)
