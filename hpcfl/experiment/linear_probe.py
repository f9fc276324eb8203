"""The linear probe: a head solved to convergence, with its penalty chosen on held-out data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from hpcfl.errors import DivergedError, HpcflError, InputError, locate
from hpcfl.experiment.convex_head import ConvexHead, HeadLoss
from hpcfl.experiment.feature_rows import FeatureRows, in_float64
from hpcfl.parts.tasks import Samples, Task

CHOSEN_L2 = "head_l2"
"""Among a target's scores."""
_STRENGTHS = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4, 1e-5)


@dataclass(frozen=True)
class LinearProbe:
    loss: HeadLoss
    task: Task
    """The one that scores, whose main metric chooses."""
    strengths: Sequence[float]
    """The values of `l2`, from the strongest down."""
    held_out: np.ndarray | None
    """Whether each training sample is kept back to choose by, if no validation split is."""
    place: str

    @staticmethod
    def strengths_of(asked: float | Sequence[float] | None) -> list[float]:
        given = _STRENGTHS if asked is None else asked if isinstance(asked, Sequence) else [asked]
        return sorted(set(given), reverse=True)

    def check(self, samples: Samples) -> None:
        """Before pretraining, on some of the target's samples."""
        if self.held_out is not None and not self.held_out.any():
            raise InputError(
                f"finetune.l2: {self.place} has no validation data to choose it by, and too few "
                f"training samples to hold out a fifth; set {self.place}.validation, or give one "
                "number, such as finetune.l2 = 0.1"
            )
        x = samples["x"]
        outputs = torch.zeros(len(x), self.loss.outputs, dtype=torch.float64, device=x.device)
        try:
            self.loss.mean(outputs, in_float64(samples))
        except HpcflError:
            raise
        except Exception as error:
            raise InputError(
                f'finetune.optimizer: "lbfgs" solves in float64, and the task\'s loss fails there: '
                f"{locate(error)}; convert its own tensors with `.to(output)`"
            ) from error

    def fit(
        self,
        head: nn.Linear,
        train: FeatureRows,
        validation: FeatureRows | None,
        score: Callable[[FeatureRows], Mapping[str, float]],
    ) -> tuple[float, list[str]]:
        """Returns the chosen `l2`, and warnings. `score` judges the head as it then is."""
        if not train.features.isfinite().all():
            raise DivergedError(
                f"fine-tuning on {self.place} diverged: its features are not finite; scale the data"
            )
        if self.held_out is None:
            l2, unsolved = self._best(head, train, self.strengths, validation, score)
        else:
            rest, held = (train[np.flatnonzero(m)] for m in (~self.held_out, self.held_out))
            l2, unsolved = self._best(head, rest, self.strengths, held, score)
            unsolved |= self._best(head, train, [l2], None, score)[1]
        warning = (
            f"the probe on {self.place} did not converge at l2 = "
            f"{', '.join(f'{s:g}' for s in sorted(unsolved))}; raise finetune.l2, or if the task's "
            "loss is not smooth, use another finetune.optimizer"
        )
        return l2, [warning] * bool(unsolved)

    def _best(
        self,
        head: nn.Linear,
        train: FeatureRows,
        strengths: Sequence[float],
        judged: FeatureRows | None,
        score: Callable[[FeatureRows], Mapping[str, float]],
    ) -> tuple[float, set[float]]:
        """Leave the best solution in the head; in a tie, that of the lowest loss."""
        metric, direction = next(iter(self.task.better.items()))
        problem, trials, unsolved = ConvexHead(self.loss, train), [], set()
        for l2 in strengths:
            if not problem.solve(l2):
                unsolved.add(l2)
            head.load_state_dict(state := problem.head_state())
            merit = []
            if judged and len(strengths) > 1:
                scores = score(judged)
                merit = [scores[metric] * (1 if direction == "higher" else -1), -scores["loss"]]
            trials.append(([-math.inf if math.isnan(m) else m for m in merit], l2, state))
        _, l2, state = max(trials, key=lambda trial: trial[:2])
        head.load_state_dict(state)
        return l2, unsolved


def every_fifth(order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether each sample is, in that order, the fifth, tenth and so on of its class."""
    held, by_class = np.zeros(len(order), bool), order[np.argsort(labels[order], kind="stable")]
    first_of_class = np.searchsorted(labels[by_class], labels[by_class])
    held[by_class] = (np.arange(len(order)) - first_of_class) % 5 == 4
    return held
