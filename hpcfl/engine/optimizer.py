"""SGD, Adam and AdamW as torch defines them, on weights whose first few clients take the step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hpcfl.native.elementwise import lie_alike, take_step

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


@dataclass
class Optimizer:
    kind: str
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    native: bool = False
    _steps: int = 0
    _moments: dict[str, list[Tensor]] = field(default_factory=dict)

    @torch.no_grad()
    def step(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        """Change the weights in place. The gradients are left as they are."""
        self._steps += 1
        rate, epsilon, betas = self.lr, 0.0, (self.momentum, 0.0)
        decay = 0.0 if self.kind == "adamw" else self.weight_decay
        if adam := self.kind != "sgd":
            correction = math.sqrt(1 - _BETA2**self._steps)
            rate = self.lr * correction / (1 - _BETA1**self._steps)
            epsilon, betas = _EPSILON * correction, (_BETA1, _BETA2)
        for name, gradient in gradients.items():
            weight = weights[name]
            moments = self._state(name, weight, 2 if adam else int(self.momentum > 0))
            if decay != self.weight_decay:
                weight.mul_(1 - self.lr * self.weight_decay)
            if self.native and (moments or decay) and lie_alike(weight, gradient, *moments):
                take_step(weight, gradient, moments, rate, decay, betas, epsilon)
                continue
            if decay:
                gradient = gradient.add(weight, alpha=decay)
            if adam:
                m, v = moments
                m.lerp_(gradient, 1 - _BETA1)
                v.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
                weight.addcdiv_(m, v.sqrt().add_(epsilon), value=-rate)
            elif self.momentum:
                (velocity,) = moments
                torch.add(gradient, velocity, alpha=self.momentum, out=velocity)
                weight.add_(velocity, alpha=-rate)
            else:
                weight.add_(gradient, alpha=-rate)

    def _state(self, name: str, weight: Tensor, count: int) -> list[Tensor]:
        if name not in self._moments:
            self._moments[name] = [torch.zeros_like(weight) for _ in range(count)]
        moments = self._moments[name]
        return [moment[: len(weight)] for moment in moments] if weight.ndim else moments
