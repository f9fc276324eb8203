"""A model with attention and a bare parameter. hpcfl stacks it as it is, under any algorithm.

hpcfl run source.dataset=digits rounds=20 client.lr=0.2 --out runs/attention \
    model.name=examples/attention.py:build algorithm.name=fedgtst algorithm.xi=0.001
"""

import torch
from torch import nn


class RowAttention(nn.Module):
    """Each row of the image is a token."""

    def __init__(self, input_shape, width, classes):
        super().__init__()
        channels, rows, columns = input_shape
        self.embedding = nn.Linear(channels * columns, width)
        self.positions = nn.Parameter(0.1 * torch.randn(rows, width))
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
        self.head = nn.Linear(rows * width, classes)

    def forward(self, x):
        tokens = self.embedding(x.transpose(1, 2).flatten(2)) + self.positions
        return self.head(self.encoder(tokens).flatten(1))


def build(input_shape, classes, width: int = 16):
    return RowAttention(input_shape, width, classes)
