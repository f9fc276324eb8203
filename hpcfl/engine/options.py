"""The options of a round: what clients do, and what the server does."""

import math
from typing import ClassVar, Literal

from pydantic import Field

from hpcfl.engine.server_optimizer import ServerOptimizerOptions
from hpcfl.options import (
    Auto,
    BelowOne,
    Choice,
    Count,
    NonNegative,
    Options,
    Positive,
    PositiveShare,
    Share,
)


class ClientOptions(Options):
    optimizer: Literal["sgd", "adam"] = "sgd"
    """It starts afresh each round. Adam has torch's betas and epsilon."""
    lr: Positive = 0.05
    """The rate of round 1."""
    momentum: BelowOne = 0.0
    """For `sgd`."""
    weight_decay: NonNegative = 0.0
    """Added to the gradient as `weight_decay * w`, after clipping."""
    clip_norm: Positive | None = None
    """Shorten each step's gradient to at most this norm."""
    batch_size: Count | Literal["full"] = 32
    """A client's last batch of an epoch may be shorter."""
    epochs: Count = 1
    """Passes over a client's samples in a round."""
    steps: Count | None = None
    """Steps in a round, in place of `epochs`."""
    schedule: Literal["constant", "step", "cosine"] = "constant"
    """How the rate changes from round to round."""
    decay: PositiveShare = 0.1
    """`step` multiplies the rate by this..."""
    decay_every: Count = 50
    """...after every so many rounds."""
    horizon: Count | Auto = "auto"
    """The round of `cosine`'s lowest rate, which it then keeps. `auto` is the first `rounds`."""
    transforms: list[Choice] = Field(default_factory=list)
    """Applied to each update in turn: `clip`, `topk`, `quantise`, `flip` or `file.py:Class`."""

    needs: ClassVar = {
        "momentum": ("optimizer", "sgd"),
        "decay": ("schedule", "step"),
        "decay_every": ("schedule", "step"),
    }

    def idle_options(self) -> list[str]:
        replaced = self.steps is not None and self.epochs != 1
        return super().idle_options() + ["epochs has no effect when steps is set"] * replaced

    def rate(self, round: int) -> float:
        if self.schedule == "step":
            return self.lr * self.decay ** ((round - 1) // self.decay_every)
        if self.schedule == "cosine":
            horizon = int(self.horizon)
            return self.lr * (1 + math.cos(math.pi * (min(round, horizon) - 1) / horizon)) / 2
        return self.lr


class ServerOptions(ServerOptimizerOptions):
    participation: PositiveShare = 1.0
    """The share of clients in a cohort, to the nearest whole number and at least one."""
    weighting: Literal["samples", "uniform"] = "samples"
    """A client's weight in the mean."""
    sampler: Choice = Choice(name="uniform")
    """`uniform`, `size`, `power` or `file.py:Class`."""
    dropout: Share = 0.0
    """The chance that a client drops out after it is drawn."""
    aggregator: Choice = Choice(name="mean")
    """`mean`, `median`, `trimmed` or `file.py:Class`."""

    def cohort_size(self, clients: int) -> int:
        return max(1, nearest(self.participation * clients))


def nearest(count: float) -> int:
    """Halves go up, also where floating point leaves them a hair short."""
    return math.floor(round(count, 9) + 0.5)
