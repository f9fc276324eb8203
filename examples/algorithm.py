"""An algorithm with a metric of its own: clients stay close to the global model's predictions.

hpcfl run source.dataset=digits partition.scheme=classes rounds=20 --out runs/distil \
    algorithm.name=examples/algorithm.py:Distil algorithm.beta=0.5
"""

from dataclasses import dataclass

import torch

import hpcfl


@dataclass(frozen=True)
class Distil(hpcfl.Algorithm):
    beta: float = 1.0

    def loss(self, stack, batch):
        logits = stack.outputs(batch)  # [clients, samples, classes]
        with torch.no_grad():
            teacher = stack.at(stack.start).outputs(batch).log_softmax(2)
        divergence = (teacher.exp() * (teacher - logits.log_softmax(2))).sum(2)
        return stack.criterion(batch, logits) + self.beta * batch.mean(divergence)

    def after_training(self, stack):
        stack.log("drift", stack.update.norm())
