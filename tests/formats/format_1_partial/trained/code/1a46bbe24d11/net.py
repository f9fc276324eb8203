import torch
from torch import nn


def build(shape, classes):
    table = torch.arange(44.0).view(11, 4) % 7 / 8  # Exact on any hardware.
    return nn.Sequential(nn.Embedding.from_pretrained(table), nn.Flatten(), nn.Linear(20, classes))
