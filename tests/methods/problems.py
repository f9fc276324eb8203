"""Tiny data and models. The models have fixed weights, so that every builder gets the same."""

import numpy as np
import torch
from torch import nn

# With batches of 4: a client below one batch, exact multiples, and last batches of one sample.
SIZES = (3, 9, 8, 14, 5, 1, 11)
CLASSES = 4


def classes(shape=(5,), sizes=SIZES):
    """Gaussian classes. Clients have skewed priors, lack some classes, and are stored mixed."""
    rng = np.random.default_rng(7)
    centres = rng.normal(size=(CLASSES, *shape))
    priors = rng.dirichlet([1.0, 0.7, 0.5, 0.5], len(sizes))
    data = {}
    for split, counts in (("train", sizes), ("test", [size + 4 for size in sizes])):
        owners = rng.permutation(np.repeat(np.arange(len(sizes)), counts))
        y = np.array([rng.choice(CLASSES, p=priors[k]) for k in owners])
        y[:CLASSES] = range(CLASSES)
        x = centres[y] + rng.normal(size=(len(y), *shape))
        data |= {f"x_{split}": x, f"y_{split}": y, f"client_{split}": owners}
    return data


def lines(outputs=2):
    """A noisy linear map that differs a little from client to client."""
    data, rng = classes(), np.random.default_rng(8)
    maps = rng.normal(size=(5, outputs)) + 0.3 * rng.normal(size=(len(SIZES), 5, outputs))
    for split in ("train", "test"):
        y = np.einsum("ni,nio->no", data[f"x_{split}"], maps[data[f"client_{split}"]])
        data[f"y_{split}"] = y + 0.1 * rng.normal(size=y.shape) + 1
    return data


def fixed(module):
    generator = torch.Generator().manual_seed(1)
    for name, parameter in module.double().named_parameters():
        scale = parameter.ndim == 1 and name.endswith("weight")
        values = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
        parameter.data = 0.4 * values + scale
    return module


def linear(input_shape, classes):
    return fixed(nn.Sequential(nn.Linear(input_shape[0], classes)))


def dense(input_shape, classes, width=6):
    return fixed(
        nn.Sequential(nn.Linear(input_shape[0], width), nn.Tanh(), nn.Linear(width, classes))
    )


def wide(input_shape, classes, width=1000):
    module = dense(input_shape, classes, width)
    module[2].weight.data /= width
    return module


def normed(input_shape, classes, width=6):
    # A bias before BatchNorm has only rounding error for a gradient, which Adam would magnify.
    first = nn.Linear(input_shape[0], width, bias=False)
    return fixed(nn.Sequential(first, nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, classes)))


def frozen(input_shape, classes, width=6):
    module = dense(input_shape, classes, width)
    module[0].weight.requires_grad_(False)
    return module


def convolutional(input_shape, classes, groups=2):
    return fixed(
        nn.Sequential(
            nn.Conv2d(input_shape[0], 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 2),
            nn.GroupNorm(groups, 4),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(16, classes),
        )
    )


class Mixing(nn.Module):
    """Its forward looks across the batch, so padding or a neighbour's samples would show."""

    def __init__(self, inputs, width, classes):
        super().__init__()
        self.first, self.norm = nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width)
        self.head = nn.Linear(2 * width, classes)

    def forward(self, x):
        h = self.norm(self.first(x))
        gates = h.view(len(h), 2, -1).softmax(2).view_as(h)
        return self.head(torch.cat([gates, torch.tanh(h + h.square().mean(0))], 1))


def mixing(input_shape, classes, width=6):
    return fixed(Mixing(input_shape[0], width, classes))


def dropping(input_shape, classes, width=6):
    module = normed(input_shape, classes, width)
    module.insert(3, nn.Dropout(0.3))
    return module


def dropping_and_mixing(input_shape, classes, width=6):
    return nn.Sequential(nn.Dropout(0.2), mixing(input_shape, classes, width))


def data_for(build, task=None):
    if task == {"name": "regression"}:
        return lines()
    return classes((3, 6, 6) if build is convolutional else (5,))


class LowRank(nn.Module):
    """LoRA from its formula, with the names that peft gives."""

    def __init__(self, base, rank=2, alpha=2):
        super().__init__()
        self.base_layer, self.scale = base.requires_grad_(False), alpha / rank
        self.lora_A = nn.ModuleDict({"default": nn.Linear(base.in_features, rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, base.out_features, bias=False)})

    def forward(self, x):
        return self.base_layer(x) + self.scale * self.lora_B.default(self.lora_A.default(x))


def adapted(input_shape, classes):
    first = LowRank(nn.Linear(int(np.prod(input_shape)), 6))
    return fixed(nn.Sequential(nn.Flatten(), first, nn.Tanh(), nn.Linear(6, classes)))


ADAPTED = f"{__file__}:adapted"
