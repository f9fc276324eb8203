"""SCAFFOLD (Karimireddy et al., ICML 2020), option II: controls cancel each client's drift."""

from dataclasses import dataclass

from hpcfl import Algorithm, Batch, InputError, Server, Setup, Stack, Vector
from hpcfl.parts.views import State


@dataclass(frozen=True)
class Scaffold(Algorithm):
    def check(self, setup: Setup) -> None:
        if setup.optimizer != "sgd" or setup.clips:
            raise InputError(
                "it reads a client's mean gradient off its update, which Adam and clipping "
                'distort; set client.optimizer = "sgd" and no client.clip_norm'
            )

    def shared_state(self, setup: Setup) -> State:
        return {"control": setup.weights.zeros()}

    def client_state(self, setup: Setup) -> State:
        return {"control": setup.weights.zeros()}

    def gradient(self, stack: Stack, batch: Batch) -> Vector:
        return super().gradient(stack, batch) - stack.own.control + stack.shared.control

    def after_training(self, stack: Stack) -> None:
        change = -stack.update / (stack.effective_steps * stack.lr) - stack.shared.control
        stack.own.control += change
        # The server's control is the weighted mean over all clients, not over the cohort.
        stack.total("change", change * stack.population_weights)

    def after_round(self, server: Server) -> None:
        server.shared.control += server.combined.change
