"""SGD and Adam as torch defines them, on weights whose first few clients take the step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


@dataclass
class Optimizer:
    kind: str
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    _steps: int = 0
    _moments: dict[str, list[Tensor]] = field(default_factory=dict)

    @torch.no_grad()
    def step(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        """Change the weights in place. The gradients are left as they are."""
        self._steps += 1
        for name, gradient in gradients.items():
            weight = weights[name]
            if self.weight_decay:
                gradient = gradient.add(weight, alpha=self.weight_decay)
            if self.kind == "adam":
                m, v = self._state(name, weight, 2)
                m.lerp_(gradient, 1 - _BETA1)
                v.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
                correction = math.sqrt(1 - _BETA2**self._steps)
                rate = self.lr * correction / (1 - _BETA1**self._steps)
                weight.addcdiv_(m, v.sqrt().add_(_EPSILON * correction), value=-rate)
            elif self.momentum:
                (velocity,) = self._state(name, weight, 1)
                torch.add(gradient, velocity, alpha=self.momentum, out=velocity)
                weight.add_(velocity, alpha=-self.lr)
            else:
                weight.add_(gradient, alpha=-self.lr)

    def _state(self, name: str, weight: Tensor, count: int) -> list[Tensor]:
        if name not in self._moments:
            self._moments[name] = [torch.zeros_like(weight) for _ in range(count)]
        moments = self._moments[name]
        return [moment[: len(weight)] for moment in moments] if weight.ndim else moments
