"""FedNova (Wang et al., NeurIPS 2020): a client's steps do not add to its weight."""

from dataclasses import dataclass

from hpcfl import Algorithm, InputError, Server, Setup, Stack


@dataclass(frozen=True)
class FedNova(Algorithm):
    def check(self, setup: Setup) -> None:
        if setup.optimizer != "sgd":
            raise InputError(
                "it needs an update that is a fixed weighted sum of gradients, which Adam's is "
                'not; set client.optimizer = "sgd"'
            )

    def after_training(self, stack: Stack) -> None:
        stack.update /= stack.effective_steps
        stack.mean("steps", stack.effective_steps)

    def after_round(self, server: Server) -> None:
        server.update *= server.combined.steps
