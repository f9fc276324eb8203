"""FedSAM (Qu et al., ICML 2022): step with the gradient from a short way uphill."""

from dataclasses import dataclass

from hpcfl import Algorithm, Batch, Stack, Vector
from hpcfl.options import NonNegative


@dataclass(frozen=True)
class FedSAM(Algorithm):
    rho: NonNegative = 0.05

    def gradient(self, stack: Stack, batch: Batch) -> Vector:
        gradient = super().gradient(stack, batch)
        if self.rho == 0:
            return gradient
        uphill = gradient * (self.rho / gradient.norm().clamp(min=1e-30))
        return super().gradient(stack.at(stack.weights + uphill), batch)
