"""Early stopping. It sees source validation scores and nothing else."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor


class EarlyStopping:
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
        """`scores` are those of the model on the validation split."""
        if self._patience is None:
            return
        score = self._sign * scores[self._metric]
        if score > self._score and math.isfinite(scores["loss"]):
            self._score, self.round = score, round
            self.model = {name: tensor.clone() for name, tensor in model.items()}
        self.exhausted = round - self.round >= self._patience

    def state_dict(self) -> dict[str, Tensor]:
        marks = torch.tensor([self._score, self.round, self.exhausted], dtype=torch.float64)
        return {"selection/marks": marks} | {f"best/{k}": v for k, v in self.model.items()}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        self._score, round, exhausted = state["selection/marks"].tolist()
        self.round, self.exhausted = int(round), bool(exhausted)
        best = (name for name in state if name.startswith("best/"))
        self.model = {name.removeprefix("best/"): state[name].to(device) for name in best}
