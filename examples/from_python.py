"""Arrays, a model and an algorithm as Python objects.

python examples/from_python.py runs/from-python
"""

import sys
from dataclasses import dataclass

import numpy as np
from torch import nn

import hpcfl


@dataclass(frozen=True)
class Ridge(hpcfl.Algorithm):
    strength: float = 0.0

    def loss(self, stack, batch):
        return stack.criterion(batch) + self.strength * stack.weights.squared_norm()


def build(input_shape, outputs):
    return nn.Linear(input_shape[0], outputs, bias=False)


def main(out):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 3))
    y = x @ [2.0, -1.0, 0.5] + rng.normal(scale=0.1, size=600)
    arrays = {"x_train": x[:500], "y_train": y[:500], "x_test": x[500:], "y_test": y[500:]}

    run = hpcfl.run(
        out=out,
        source={**arrays, "client_train": np.arange(500) % 20},
        partition={"scheme": "given"},
        task="regression",
        model=build,
        algorithm=Ridge(strength=0.01),
        client={"lr": 0.2},
        rounds=30,
    )
    print("last round:", run.metrics[-1])
    print("coefficients:", run.model(build).weight.detach().numpy().round(2))


if __name__ == "__main__":
    main(sys.argv[1])
