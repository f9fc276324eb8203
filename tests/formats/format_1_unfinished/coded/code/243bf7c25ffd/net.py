from torch import nn


def build(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, classes))
