"""A task: the focal loss (Lin et al., ICCV 2017), scored by top-2 accuracy.

hpcfl run source.dataset=digits rounds=20 --out runs/focal \
    task.name=examples/task.py:Focal task.gamma=1.5
"""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F

import hpcfl


@dataclass(frozen=True)
class Focal(hpcfl.Task):
    gamma: float = 2.0

    categorical: ClassVar = True
    better: ClassVar = {"top2": "higher", "loss": "lower"}

    def loss(self, output, samples):
        surprise = F.cross_entropy(output, samples["y"], reduction="none")  # [samples]
        return (1 - (-surprise).exp()) ** self.gamma * surprise

    def metrics(self, output, samples):
        return {"top2": (output.topk(2).indices == samples["y"][:, None]).any(1)}
