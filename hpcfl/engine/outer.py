"""Plain SGD for Linear layers, whose weight gradient is the outer product `dy^T x`.

With small batches, time goes into moving each client's weights through memory, not into
arithmetic. So that gradient is never written out; and where a client sees fewer samples in a
round than the layer is wide, neither is its weight.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hpcfl.engine.optimizers import Optimizer
from hpcfl.parts.vector import Vector
from hpcfl.stacking.kernels.products import affine


class InPlace:
    """Stands in for one layer's product, and adds each step straight to the clients' weights."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.detach()

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self.x, self.y = x.detach(), self._product(x, bias).requires_grad_()
        return self.y

    def step(self, dy: Tensor, sgd: Optimizer) -> None:
        decay = 1 - sgd.lr * sgd.weight_decay
        self._weight[: len(dy)].baddbmm_(dy.mT, self.x, beta=decay, alpha=-sgd.lr)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return affine(x, self._weight[: len(x)], bias)


class Factored(InPlace):
    """Keeps client k's weight as `start + changes[k]^T inputs[k]`, with a row for each sample."""

    def __init__(self, start: Tensor, clients: int, rows: int) -> None:
        super().__init__(start)  # [out, in]
        self._changes, self._inputs = (start.new_zeros(clients, rows, n) for n in start.shape)
        self._used = 0

    @staticmethod
    def pays(shape: torch.Size, rows: int) -> bool:
        return rows * sum(shape) < shape.numel()

    def step(self, dy: Tensor, sgd: Optimizer) -> None:
        clients, rows = len(dy), slice(self._used, self._used + dy.shape[1])
        torch.mul(dy, -sgd.lr, out=self._changes[:clients, rows])
        self._inputs[:clients, rows] = self.x
        self._used = rows.stop

    def weighted_update(self, weights: Tensor) -> Tensor:
        """[1, out, in]: the clients' updates, summed with their weights, in one product."""
        changes = self._changes * weights.to(self._changes)[:, None, None]
        return (changes.flatten(0, 1).T @ self._inputs.flatten(0, 1))[None]

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = x.contiguous() @ self._weight.T
        if self._used:
            seen = (slice(len(x)), slice(self._used))
            y = y.baddbmm(affine(x, self._inputs[seen], None), self._changes[seen])
        return y if bias is None else y + bias[:, None]


def gradient(loss: Tensor, weights: Vector, layers: Mapping[str, InPlace]) -> Vector:
    """Where a layer stood in for a weight, the result holds that layer's `dy`."""
    sources = {**weights, **{name: layer.y for name, layer in layers.items()}}
    found = torch.autograd.grad(loss.sum(), list(sources.values()), materialize_grads=True)
    return Vector(dict(zip(sources, found, strict=True)))


def step(weights: Vector, gradient: Vector, layers: Mapping[str, InPlace], sgd: Optimizer) -> None:
    """One step for all weights. Without `layers`, the optimiser may be of any kind."""
    sgd.step(weights, {name: part for name, part in gradient.items() if name not in layers})
    for name, layer in layers.items():
        layer.step(gradient[name], sgd)
