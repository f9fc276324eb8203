"""Solve a Linear head on standardised features: `mean loss + l2 / 2 * ‖W‖²`, by L-BFGS."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hpcfl.experiment.feature_rows import FeatureRows
from hpcfl.heartbeat import beat
from hpcfl.native.matrices import product
from hpcfl.parts.checks import mean_loss, prediction_counts
from hpcfl.parts.tasks import Samples, Task

_MOST_PASSES = 5000
_TOLERANCE = 1e-5
"""A solution's largest gradient, as a share of the largest with the best bias alone."""
_CLOSE_ENOUGH = 1e-3
"""The same share, above which a run warns."""
_SCALE = 1e6
"""The first gradient, as L-BFGS sees it. It drops curvature below a fixed size, and would stall."""
_WIDEST_ROTATED = 2048


@dataclass(frozen=True)
class HeadLoss:
    task: Task
    outputs: int
    """Those of the head."""
    finish: Callable[[Tensor], Tensor]
    """From the head's output to what the task sees."""
    rows_at_once: int
    native: bool
    """Whether the run has the native kernels."""

    def mean(self, outputs: Tensor, samples: Samples) -> Tensor:
        return mean_loss(self.task, self.finish(outputs), samples)


class ConvexHead:
    """In float64, and along the features' principal axes, where a step for each suits L-BFGS.

    The penalty is the same along any orthogonal axes, so they change the path and not the solution.
    """

    def __init__(self, loss: HeadLoss, train: FeatureRows) -> None:
        self._head_loss, x = loss, train.features.to(torch.float64, copy=True)
        self._mean, spread = x.mean(0), x.std(0, correction=0)
        # What varies only by rounding is a constant, and gets the weight 0.
        varies = spread > 4 * torch.finfo(train.features.dtype).eps * self._mean.abs()
        self._gain = spread.reciprocal().where(varies, 0)
        x.sub_(self._mean).mul_(self._gain)
        self._axes, self._variances = None, torch.ones_like(spread)
        if x.shape[1] <= _WIDEST_ROTATED:
            variances, axes = torch.linalg.eigh((x.T @ x / len(x)).cpu())
            self._axes, self._variances = axes.to(x.device), variances.clamp(min=0).to(x.device)
            x = x @ self._axes
        self._rows = train.in_float64(x)
        counts = [self._count(piece) for piece in self._pieces()]
        self._shares = [count / (sum(counts) or 1) for count in counts]
        self._weights = x.new_zeros(x.shape[1] + 1, loss.outputs)  # The last row is the bias.
        # Progress is measured from the best bias alone. From zero, labels with a large mean would
        # make all that the features add look negligible.
        bias_only = torch.cat([torch.zeros_like(spread), spread.new_ones(1)])[:, None]
        self._start = self._loss(self._weights)
        self._minimise(bias_only, 0 * bias_only, _TOLERANCE**2)
        self._start = self._loss(self._weights)

    def solve(self, l2: float) -> bool:
        """It goes on from the last solution. Returns whether it converged."""
        one = self._variances.new_ones(1)
        # 0.1 stands for the loss's curvature. A wrong guess only costs passes.
        step = torch.cat([0.1 * self._variances + l2, 0.1 * one]).rsqrt()[:, None]
        decay = torch.cat([torch.full_like(self._variances, l2), 0 * one])[:, None]
        return self._minimise(step, decay, _TOLERANCE) <= _CLOSE_ENOUGH

    def _minimise(self, step: Tensor, decay: Tensor, tolerance: float) -> float:
        """Returns the largest gradient that is left, as a share of the largest at the start.

        `step` and `decay` have a row for each of the weights'. torch's L-BFGS has fixed thresholds,
        so it is shown a problem whose units come from the start, and not from the labels.
        """
        loss, gradient = self._start
        size = max(float((gradient * step).abs().max()), 1e-3 * abs(loss) ** 0.5) or 1
        reach = min(size, 1)  # Of the first step. A longer one could overflow a loss with an exp.
        origin, step, unit = self._weights, step * reach, _SCALE / (size * reach)
        move = torch.zeros_like(origin)

        def objective() -> float:
            self._weights = weights = origin + move * step
            loss, gradient = self._loss(weights)
            move.grad = (gradient + decay * weights) * step * unit
            return (loss + float((decay * weights.square()).sum()) / 2) * unit

        torch.optim.LBFGS(
            [move],
            max_iter=_MOST_PASSES,
            max_eval=_MOST_PASSES,
            tolerance_grad=tolerance * _SCALE,
            tolerance_change=1e-15 * _SCALE,
            history_size=30,
            line_search_fn="strong_wolfe",
        ).step(objective)
        objective()
        assert move.grad is not None
        return float(move.grad.abs().max()) / _SCALE

    def head_state(self) -> dict[str, Tensor]:
        """For a Linear layer on the features as the model gives them."""
        weight, bias = self._weights[:-1], self._weights[-1]
        weight = (weight if self._axes is None else self._axes @ weight) * self._gain[:, None]
        return {"weight": weight.T, "bias": bias - self._mean @ weight}

    @torch.enable_grad()
    def _loss(self, weights: Tensor) -> tuple[float, Tensor]:
        """The mean loss, and its gradient."""
        total, gradient = 0.0, torch.zeros_like(weights)
        for piece, share in zip(self._pieces(), self._shares, strict=True):
            outputs = self._times(weights[:-1].T, piece.features.T).T.contiguous()
            outputs.add_(weights[-1]).requires_grad_()
            loss = share * self._head_loss.mean(outputs, piece.samples())
            (slope,) = torch.autograd.grad(loss, outputs)
            gradient[:-1] += self._times(slope.T, piece.features).T
            gradient[-1] += slope.sum(0)
            total += float(loss.detach())
            beat()
        return total, gradient

    def _times(self, a: Tensor, b: Tensor) -> Tensor:
        """`a` has a row for each of the few outputs, and torch's library is slow on such."""
        return product(a[None], b[None])[0] if self._head_loss.native else a @ b

    def _pieces(self) -> Iterator[FeatureRows]:
        return self._rows.pieces(self._head_loss.rows_at_once)

    def _count(self, piece: FeatureRows) -> float:
        counts = prediction_counts(self._head_loss.task, piece.samples())
        return len(piece) if counts is None else float(counts.sum())
