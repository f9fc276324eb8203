"""A small network with padded convolutions, written as a user's own model would be."""

from torch import nn


def build(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 10, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(10, 20, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(20 * (height // 4) * (width // 4), 50),
        nn.ReLU(),
        nn.Linear(50, classes),
    )
