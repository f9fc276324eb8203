"""FedSR (Nguyen et al., NeurIPS 2022): Gaussian features, kept small and close to their class.

`mu` is the head's input and `sigma` comes from an extra Linear on it, so that any model works
and the exported one has the same layers as under every other method.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from hpcfl import Algorithm, Batch, InputError, Setup, Stack
from hpcfl.options import NonNegative


@dataclass(frozen=True)
class FedSR(Algorithm):
    l2r: NonNegative = 0.01
    cmi: NonNegative = 5e-4

    def check(self, setup: Setup) -> None:
        if not (setup.classes and setup.features):
            raise InputError(
                "it needs a task with classes, one for each sample, and a model that ends with "
                "its head"
            )

    def extra_parameters(self, setup: Setup) -> Mapping[str, Tensor]:
        sigma = torch.nn.Linear(setup.features, setup.features)
        return {
            "fedsr.weight": sigma.weight,
            "fedsr.bias": sigma.bias,
            "fedsr.m": torch.zeros(setup.classes, setup.features),
            "fedsr.t": torch.ones(setup.classes, setup.features),
            "fedsr.c": torch.ones(1, 1),
        }

    def personal(self, setup: Setup) -> Iterable[str]:
        return "fedsr.m", "fedsr.t", "fedsr.c"

    def loss(self, stack: Stack, batch: Batch) -> Tensor:
        w = stack.weights
        mu = stack.features(batch)  # [clients, samples, features]
        sigma = softplus(mu @ w["fedsr.weight"].mT + w["fedsr.bias"][:, None])
        z = mu + sigma * torch.randn_like(mu)
        loss = stack.criterion(batch, stack.head(z))

        m = w["fedsr.m"].take_along_dim(batch.y[..., None], 1)
        t = softplus(w["fedsr.t"]).take_along_dim(batch.y[..., None], 1)
        mean, deviation = w["fedsr.c"] * mu, (w["fedsr.c"] * sigma).abs()
        kl = (t / deviation).log() + (deviation**2 + (mean - m) ** 2) / (2 * t**2) - 0.5
        return loss + batch.mean(self.l2r * z.norm(dim=2) + self.cmi * kl.sum(2))
