"""A model of your own. Each operation in it can be stacked, so many clients train at once.

hpcfl run source.dataset=digits rounds=20 --out runs/residual \
    model.name=examples/model.py:build model.width=8
"""

import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, channels, width, classes):
        super().__init__()
        self.stem = nn.Conv2d(channels, width, 3, padding=1)
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(2, width))
        self.head = nn.Linear(16 * width, classes)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = F.relu(x + self.block(x))
        return self.head(F.adaptive_avg_pool2d(x, 4).flatten(1))


def build(input_shape, classes, width: int = 16):
    return Residual(input_shape[0], width, classes)
