"""A criterion: each client leaves the classes that it lacks out of its softmax.

hpcfl run source.dataset=digits partition.scheme=classes rounds=20 --out runs/present \
    loss.criterion.name=examples/criterion.py:PresentClasses loss.criterion.margin=10
"""

from dataclasses import dataclass

import hpcfl


@dataclass(frozen=True)
class PresentClasses(hpcfl.Criterion):
    margin: float = 20.0

    def check(self, setup):
        if not setup.classes:
            raise hpcfl.InputError("PresentClasses needs a task with classes")

    def adjust(self, outputs, stack):
        absent = stack.class_counts == 0  # [clients, classes]
        return outputs - self.margin * absent[:, None]
