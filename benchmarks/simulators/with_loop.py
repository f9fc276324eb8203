"""A tight plain PyTorch loop: one module, no DataLoader, no optimiser object, a running sum."""

import math

import torch
from torch.nn.functional import cross_entropy
from workloads import LR, STANDARD_SHARE, XI, Trial

torch.set_num_threads(1)
trial = Trial()
model, read = trial.load()
parameters = list(model.parameters())
state = [t for t in model.state_dict().values() if t.is_floating_point()]
size, guided = trial.workload.batch, trial.workload.algorithm == "fedgtst"


def norm(tensors):
    return torch.stack([torch.linalg.vector_norm(t) for t in tensors]).norm()


def train(start, x, y, guide):
    torch._foreach_copy_(state, start)
    for inputs, labels in zip(x.split(size), y.split(size), strict=True):
        loss = cross_entropy(model(inputs), labels)
        if guide is not None:
            gradient = torch.autograd.grad(loss, parameters, create_graph=True)
            loss = loss + XI * (norm(gradient) - guide) ** 2
        gradient = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradient, alpha=-LR)


def measure(x, y):
    return float(norm(torch.autograd.grad(cross_entropy(model(x), y), parameters)))


guide = None
trial.mark()
for number in range(1, trial.rounds + 1):
    cohort, norms = trial.cohort(number), []
    start, mean = [t.clone() for t in state], [torch.zeros_like(t) for t in state]
    samples = trial.sizes[cohort].sum()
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
    guide = max(norms, default=None)
    trial.mark()
trial.report(model)
