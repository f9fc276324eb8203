"""Early stopping. It sees source validation scores and nothing else."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hpcfl.options import Count, Options, Whole


class EvaluateOptions(Options):
    every: Whole = 1
    """Evaluate the global model every so many rounds, and after the last. 0: only then."""
    gradient_statistics: bool = False
    """In those rounds, also measure the cohort's gradient norm and variance."""
    patience: Count | None = None
    """Stop after so many rounds without a better validation score, and keep the best weights."""
    probe_every: Count | None = None
    """Fine-tune a head on the target every so many rounds. It only reports."""


class Selection:
    """The best weights so far. Of equal scores, the earliest wins."""

    def __init__(self, patience: int | None, better: Mapping[str, str]) -> None:
        self._patience = patience
        self._metric, direction = next(iter(better.items()))
        self._sign = 1 if direction == "higher" else -1
        self._score = -torch.inf
        self.round = 0
        self.model: dict[str, Tensor] = {}
        self.exhausted = False

    def offer(self, round: int, scores: Mapping[str, float], model: Mapping[str, Tensor]) -> None:
        if self._patience is None:
            return
        if (score := self._sign * scores[f"validation_{self._metric}"]) > self._score:
            self._score, self.round = score, round
            self.model = {name: tensor.clone() for name, tensor in model.items()}
        self.exhausted = round - self.round >= self._patience

    def state(self) -> dict[str, Tensor]:
        marks = torch.tensor([self._score, self.round, self.exhausted], dtype=torch.float64)
        return {"selection/marks": marks} | {f"best/{k}": v for k, v in self.model.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._score, round, exhausted = state["selection/marks"].tolist()
        self.round, self.exhausted = int(round), bool(exhausted)
        self.model = {k.removeprefix("best/"): v for k, v in state.items() if k.startswith("best/")}
