"""FedProx (Li et al., MLSys 2020): add mu / 2 * ||w - x||^2 to the local loss."""

from dataclasses import dataclass

from hpcfl import Algorithm, Batch, Stack, Vector
from hpcfl.options import NonNegative


@dataclass(frozen=True)
class FedProx(Algorithm):
    mu: NonNegative = 0.01

    def gradient(self, stack: Stack, batch: Batch) -> Vector:
        return super().gradient(stack, batch) + self.mu * (stack.weights - stack.start)
