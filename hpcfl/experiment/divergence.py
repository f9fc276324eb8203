"""Tell a model that has blown up from one whose data is merely on a large scale."""

import functools
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from hpcfl.engine.context import Context
from hpcfl.engine.evaluation import evaluate
from hpcfl.errors import DivergedError

_LARGE_WEIGHT = 4e6
_GROWTH = 1e6


class Divergence:
    """Values that are not finite end a round by themselves. A blow-up can stay finite for long."""

    def __init__(self, context: Context, initial_weights: Mapping[str, Tensor]) -> None:
        self._context, self._initial_weights = context, initial_weights

    def check(self, round: int, losses: Iterable[float], model: Mapping[str, Tensor]) -> None:
        """Every rank calls this with the same values."""
        if not all(map(math.isfinite, losses := list(losses))):
            what = "its loss on held-out data is not finite"
        elif losses and _is_large(model) and max(losses) > _GROWTH * abs(self._untrained_loss):
            what = f"its loss is {max(losses):.3g}, and untrained it was {self._untrained_loss:.3g}"
        else:
            return
        raise DivergedError(
            f"diverged in round {round}: the model has blown up: {what}. Lower client.lr, "
            "server.lr or the method's coefficients, set client.clip_norm, or scale the data"
        )

    @functools.cached_property
    def _untrained_loss(self) -> float:
        """On all the training data. Most runs never need it."""
        context, network = self._context, self._context.network
        present = network.export()
        network.load(self._initial_weights)
        with context.clock.section("evaluation"):
            loss = evaluate(network, context.parts.task, context.feed, context.world)["loss"]
        network.load(present)
        return loss


def _is_large(model: Mapping[str, Tensor]) -> bool:
    floats = (t for t in model.values() if t.is_floating_point() and t.numel())
    extremes = torch.stack([end for tensor in floats for end in (tensor.amin(), tensor.amax())])
    return bool(extremes.abs().max() > _LARGE_WEIGHT)
