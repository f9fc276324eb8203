"""Three rules that might make an image model's features transfer better than FedAvg's.

hpcfl run source.dataset=digits input.mean=0.5 input.std=0.5 rounds=20 --out runs/negatives \
    algorithm.name=examples/transfer_rules.py:Negatives algorithm.share=0.1

Each tries to keep the features from holding only what the source's classes need.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import hpcfl

SIDE = 8


@dataclass(frozen=True)
class FeatureDropout(hpcfl.Algorithm):
    """The head sees only some of the features, so none of them can be relied on."""

    share: float = 0.3

    def check(self, setup):
        setup.require_features()

    def loss(self, stack, batch):
        return stack.criterion(batch, stack.head(F.dropout(stack.features(batch), self.share)))


@dataclass(frozen=True)
class Reconstruction(hpcfl.Algorithm):
    """A linear decoder must recover a small grey copy of the image from the head's input."""

    strength: float = 1.0

    def check(self, setup):
        setup.require_features()

    def extra_parameters(self, setup):
        return {
            "decoder.weight": torch.zeros(setup.features, SIDE**2),
            "decoder.bias": torch.zeros(1, SIDE**2),
        }

    def loss(self, stack, batch):
        features, w = stack.features(batch), stack.weights  # [clients, samples, features]
        small = F.interpolate(batch.x.mean(2), SIDE, mode="area").flatten(2)
        error = features @ w["decoder.weight"] + w["decoder.bias"] - small
        penalty = batch.mean(error.square().mean(2))
        return stack.criterion(batch, stack.head(features)) + self.strength * penalty


@dataclass(frozen=True)
class Negatives(hpcfl.Algorithm):
    """Some images become their negatives. It expects pixels that are scaled to ±1."""

    share: float = 0.5

    def loss(self, stack, batch):
        flipped = torch.rand_like(batch.real) < self.share  # [clients, samples]
        x = torch.where(flipped[..., None, None, None], -batch.x, batch.x)
        return stack.criterion(replace(batch, arrays={**batch.arrays, "x": x}))
