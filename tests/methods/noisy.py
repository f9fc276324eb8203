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
