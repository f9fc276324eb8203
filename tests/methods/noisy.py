"""Parts that draw from the global generators in every hook."""

import random
from typing import ClassVar

import numpy as np
import torch

import hpcfl


def noise(like):
    return 0.001 * (torch.randn_like(like) + np.random.normal() + random.random())


class Algorithm(hpcfl.Algorithm):
    def gradient(self, stack, batch):
        return super().gradient(stack, batch) + stack.weights.map(noise)

    def after_training(self, stack):
        stack.update += stack.update.map(noise)

    def after_round(self, server):
        server.update += server.update.map(noise)


class Aggregator(hpcfl.Aggregator):
    coordinatewise: ClassVar = True

    def combine(self, updates, weights):
        return weights @ updates + noise(updates[0])


class Scales(hpcfl.Algorithm):
    """Each client's values have another size in each round, so the ranks need different words."""

    def after_training(self, stack):
        stack.total("total", stack.update * 10 ** (50 * torch.rand_like(stack.sizes) - 25))

    def after_round(self, server):
        server.log("total", server.combined.total.map(torch.Tensor.double).norm())
