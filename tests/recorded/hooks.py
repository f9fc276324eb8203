"""Parts that use the corners of the interface which no built-in part does."""

import random
from typing import ClassVar

import numpy as np
import torch

import hpcfl


def noise(like):
    return 0.001 * (torch.randn_like(like) + np.random.normal() + random.random())


class Drawing(hpcfl.Algorithm):
    def shared_state(self, setup):
        return {"shift": setup.weights.map(noise), "level": 0.0}

    def survey(self, stack):
        stack.mean("level", noise(stack.sizes))

    def after_survey(self, server):
        server.shared.level = server.combined.level + noise(server.combined.level)

    def before_training(self, stack):
        stack.weights = stack.weights + stack.shared.shift + stack.weights.map(noise)

    def gradient(self, stack, batch):
        return super().gradient(stack, batch) + stack.weights.map(noise) + stack.shared.level

    def after_training(self, stack):
        stack.update += stack.update.map(noise)

    def after_round(self, server):
        server.update += server.update.map(noise)


class DrawingSampler(hpcfl.Sampler):
    def choose(self, population, count):
        return torch.randperm(len(population.sizes))[:count].numpy()


class DrawingAggregator(hpcfl.Aggregator):
    coordinatewise: ClassVar = True

    def combine(self, updates, weights):
        return weights @ updates + noise(updates[0])


class Counting(hpcfl.Algorithm):
    """Its steps assign to the clients' state while clients drop out of the stack."""

    def client_state(self, setup):
        return {"steps": 0, "velocity": setup.weights.zeros()}

    def gradient(self, stack, batch):
        stack.own.steps = stack.own.steps + 1
        stack.own.velocity = 0.5 * stack.own.velocity + super().gradient(stack, batch)
        stack.log("speed", stack.own.velocity.norm())
        return stack.own.velocity

    def after_training(self, stack):
        stack.total("steps", stack.own.steps)
        stack.maximum("velocity", stack.own.velocity)

    def after_round(self, server):
        server.log("steps", server.combined.steps)
        server.log("velocity", server.combined.velocity.norm())


class Logging(hpcfl.Algorithm):
    def after_training(self, stack):
        stack.log("size", stack.sizes)
