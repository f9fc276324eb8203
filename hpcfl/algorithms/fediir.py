"""FedIIR (Guo et al., ICML 2023): align each client's head gradient with the cohort's."""

from dataclasses import dataclass

from torch import Tensor

from hpcfl import Algorithm, Batch, InputError, Server, Setup, Stack
from hpcfl.options import BelowOne, NonNegative
from hpcfl.parts.views import State


@dataclass(frozen=True)
class FedIIR(Algorithm):
    gamma: NonNegative = 1e-3
    ema: BelowOne = 0.95

    def check(self, setup: Setup) -> None:
        if not setup.head:
            raise InputError("it needs a head that trains; end the model with a Linear layer")

    def shared_state(self, setup: Setup) -> State:
        return {"head_gradient": setup.weights.only(setup.head).zeros()}

    def survey(self, stack: Stack) -> None:
        stack.mean("head_gradient", stack.full_gradient(stack.shared.head_gradient.keys()))

    def after_survey(self, server: Server) -> None:
        old, new = server.shared.head_gradient, server.combined.head_gradient
        server.shared.head_gradient = self.ema * old + (1 - self.ema) * new

    def loss(self, stack: Stack, batch: Batch) -> Tensor:
        loss, goal = stack.criterion(batch), stack.shared.head_gradient
        gradient = stack.gradient(loss, goal.keys(), differentiable=True)
        return loss + self.gamma * (gradient - goal).squared_norm()
