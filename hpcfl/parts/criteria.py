"""What a client's loss is applied to in training: its logits, adjusted by its own class counts.

`logit` follows Menon et al. (ICLR 2021) and the poster of Ju, Singh and Hellander, `fedlc`
Zhang et al. (ICML 2022), and `fedrs` Li and Zhan (KDD 2021).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpcfl.errors import InputError
from hpcfl.parts.views import Setup, Stack


@dataclass(frozen=True)
class Criterion:
    """Leaves the outputs as they are. Subclass as a frozen dataclass whose fields are options."""

    def check(self, setup: Setup) -> None:
        """Raise `InputError` if the criterion would be wrong in this set-up."""

    def adjust(self, outputs: Tensor, stack: Stack) -> Tensor:
        """[clients, samples, ...]: what the task's loss sees in place of the model's outputs."""
        return outputs

    def global_bias(self, prior: np.ndarray) -> np.ndarray:
        """[classes]: added to the head's bias when a model is scored or saved, if overridden.

        `prior` is the weighted mean of all clients' class priors.
        """
        return np.zeros_like(prior)


@dataclass(frozen=True)
class _ByClassCounts(Criterion):
    def check(self, setup: Setup) -> None:
        if not setup.classes:
            raise InputError(
                "loss.adjustment: needs class counts, and this task has no classes, or not one "
                'for each sample; set it to "none"'
            )


@dataclass(frozen=True)
class LogitAdjustment(_ByClassCounts):
    tau: float

    def adjust(self, outputs: Tensor, stack: Stack) -> Tensor:
        n = stack.class_counts[:, None]
        return outputs + torch.log((n / n.sum(2, keepdim=True)) ** self.tau + 1e-12)


@dataclass(frozen=True)
class SharedPrior(LogitAdjustment):
    """The global model gets back the prior that its clients took out."""

    def global_bias(self, prior: np.ndarray) -> np.ndarray:
        return self.tau * np.log(prior.clip(min=1e-12))


@dataclass(frozen=True)
class FedLC(_ByClassCounts):
    tau: float

    def adjust(self, outputs: Tensor, stack: Stack) -> Tensor:
        return outputs - self.tau * stack.class_counts[:, None].clamp(min=1e-8) ** -0.25


@dataclass(frozen=True)
class FedRS(_ByClassCounts):
    alpha: float

    def adjust(self, outputs: Tensor, stack: Stack) -> Tensor:
        n = stack.class_counts[:, None]
        return outputs * (self.alpha + (1 - self.alpha) * n / n.amax(2, keepdim=True))


def built_in_criterion(adjustment: str, tau: float, alpha: float, share_prior: bool) -> Criterion:
    """The one that the options of `[loss]` describe."""
    logit = SharedPrior(tau) if share_prior else LogitAdjustment(tau)
    return {"none": Criterion(), "logit": logit, "fedlc": FedLC(tau), "fedrs": FedRS(alpha)}[
        adjustment
    ]
