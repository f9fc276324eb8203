"""How the aggregated update moves the global model (Hsu et al. 2019; Reddi et al., ICLR 2021)."""

from typing import ClassVar, Literal

import torch

from hpcfl.options import BelowOne, Options, Positive
from hpcfl.parts.vector import Vector


class ServerOptimizerOptions(Options):
    optimizer: Literal["sgd", "adam", "yogi", "adagrad"] = "sgd"
    """The adaptive ones have no bias correction, as published."""
    lr: Positive | None = None
    """By default 1 for `sgd`, which is plain averaging, and 0.01 for the others."""
    momentum: BelowOne = 0.0
    """For `sgd`."""
    beta1: BelowOne | None = None
    """By default 0.9, and 0 for `adagrad`."""
    beta2: BelowOne = 0.99
    """For `adam` and `yogi`."""
    epsilon: Positive = 1e-3
    """Added to the root of the second moment."""

    needs: ClassVar = {
        "momentum": ("optimizer", "sgd"),
        "beta1": ("optimizer", "adam", "yogi", "adagrad"),
        "beta2": ("optimizer", "adam", "yogi"),
        "epsilon": ("optimizer", "adam", "yogi", "adagrad"),
    }

    @property
    def rate(self) -> float:
        return self.lr or (1.0 if self.optimizer == "sgd" else 0.01)

    @property
    def first_decay(self) -> float:
        if self.beta1 is not None:
            return self.beta1
        return 0.0 if self.optimizer == "adagrad" else 0.9


def server_step(
    update: Vector, moments: dict[str, Vector], options: ServerOptimizerOptions
) -> Vector:
    """What to add to the global model. `moments` starts empty and is updated."""
    if options.optimizer == "sgd":
        if options.momentum:
            update = moments["m"] = update + options.momentum * moments.get("m", 0.0)
        return update if options.rate == 1 else options.rate * update

    b1, b2, square = options.first_decay, options.beta2, update * update
    m = moments["m"] = (1 - b1) * update + b1 * moments.get("m", 0.0)
    v = moments.get("v") or update.zeros()
    if options.optimizer == "adam":
        v = b2 * v + (1 - b2) * square
    elif options.optimizer == "yogi":
        v = v - (1 - b2) * square * (v - square).map(torch.sign)
    else:
        v = v + square
    moments["v"] = v
    return options.rate * m / (v.map(torch.sqrt) + options.epsilon)
