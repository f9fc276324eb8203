"""Logit adjustment: each client shifts its logits by its own class counts while it trains.

`logit` follows Menon et al. (ICLR 2021) and the poster of Ju, Singh and Hellander, `fedlc`
Zhang et al. (ICML 2022), and `fedrs` Li and Zhan (KDD 2021).
"""

from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from hpcfl.options import NonNegative, Options, Share


class LossOptions(Options):
    adjustment: Literal["none", "logit", "fedlc", "fedrs"] = "none"
    """How a client's class counts change its logits in training."""
    tau: NonNegative = 1.0
    """The strength of `logit` and `fedlc`."""
    alpha: Share = 0.5
    """The factor that `fedrs` gives the logit of an absent class."""
    share_prior: bool = False
    """Add the mixture of all clients' priors to the global model's logits. This discloses it."""

    needs: ClassVar = {"tau": ("adjustment", "logit", "fedlc"), "alpha": ("adjustment", "fedrs")}

    @model_validator(mode="after")
    def _prior_needs_logit(self) -> Self:
        if self.share_prior and self.adjustment != "logit":
            raise ValueError(
                'share_prior puts back the prior that adjustment = "logit" takes out, and would '
                "count it twice otherwise; set that, or turn share_prior off"
            )
        return self


def adjust(logits: Tensor, counts: Tensor, options: LossOptions) -> Tensor:
    """logits: [clients, samples, classes]. counts: [clients, classes]."""
    n = counts[:, None]
    if options.adjustment == "fedrs":
        return logits * (options.alpha + (1 - options.alpha) * n / n.amax(2, keepdim=True))
    if options.adjustment == "fedlc":
        return logits - options.tau * n.clamp(min=1e-8) ** -0.25
    return logits + torch.log((n / n.sum(2, keepdim=True)) ** options.tau + 1e-12)
