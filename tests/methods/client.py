"""One client of the plain loop: its batches, its loss, its training and its measured gradient."""

import copy
import itertools
import types

import torch
import torch.nn.functional as F
from torch import nn

from hpcfl.keys import generator


def flat(tensors):
    return torch.cat([torch.zeros(0).double(), *(t.detach().flatten() for t in tensors)])


def unflat(vector, like):
    pieces = vector.split([t.numel() for t in like])
    return [piece.view_as(t) for piece, t in zip(pieces, like, strict=True)]


def trained(module):
    return [p for p in module.parameters() if p.requires_grad]


def slopes(loss, parameters, **options):
    """Zero for a parameter that the loss does not use."""
    return torch.autograd.grad(loss, parameters, materialize_grads=True, **options)


def norms(model):
    return [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]


def spare_single_values(model):
    """Given one value a channel, BatchNorm uses its running statistics and leaves them alone."""

    def forward(layer, x):
        if x.numel() > layer.num_features:
            return type(layer).forward(layer, x)
        statistics = layer.running_mean, layer.running_var
        return F.batch_norm(x, *statistics, layer.weight, layer.bias, eps=layer.eps)

    for layer in norms(model):
        layer.forward = types.MethodType(forward, layer)


class Client:
    def __init__(self, id, x, y, options):
        self.id, self.x, self.y, self.size = id, torch.tensor(x), torch.tensor(y), len(x)
        self.options, self.criterion = options["client"], options["loss"]
        self.task = options["task"].get("name")
        self.weight = self.predictions(self.y)
        batch_size = self.options.get("batch_size", 32)
        self.batch_size = self.size if batch_size == "full" else batch_size
        self.kept, self.control, self.residual, self.last_loss = {}, 0.0, 0.0, None

    def counts(self, classes):
        return torch.bincount(self.y, minlength=classes).double()

    def predictions(self, y):
        """Under next-token, `y` holds each position's next token. -100 stands for none."""
        return int((y != -100).sum()) if self.task in ("next-token", "segmentation") else len(y)

    def loss(self, f, y):
        if self.task == "regression":
            return F.mse_loss(f, y.view_as(f))
        if self.task == "multi-label":
            return -torch.where(y > 0, f.sigmoid(), 1 - f.sigmoid()).log().mean()
        if self.task in ("next-token", "segmentation"):
            f, real = f.movedim(1, -1) if self.task == "segmentation" else f, y != -100
            return F.cross_entropy(f[real], y[real], reduction="sum") / max(1, real.sum())
        n, tau = self.counts(f.shape[1]), self.criterion.get("tau", 1)
        match self.criterion.get("adjustment"):
            case "logit":
                f = f + torch.log((n / n.sum()) ** tau + 1e-12)
            case "fedlc":
                f = f - tau * torch.where(n > 0, n, 1e-8) ** -0.25
            case "fedrs":
                alpha = self.criterion.get("alpha", 0.5)
                f = f * (alpha + (1 - alpha) * n / n.max())
        return F.cross_entropy(f, y)

    def batches(self, seed, round):
        rng, steps = generator(seed, "batches", round, self.id), self.options.get("steps")
        stream = (
            rows
            for _ in range(steps or self.options.get("epochs", 1))
            for rows in torch.tensor(rng.permutation(self.size)).split(self.batch_size)
        )
        return list(itertools.islice(stream, steps))

    def train(self, model, seed, round, lr, objective=None, shift=None, rho=0):
        """Train `model` in place and return the number of steps."""
        option, parameters = self.options.get, trained(model)
        decay = option("weight_decay", 0)
        if adam := {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}.get(option("optimizer")):
            optimizer = adam(parameters, lr, weight_decay=decay, foreach=False)
        else:
            optimizer = torch.optim.SGD(parameters, lr, option("momentum", 0), weight_decay=decay)
        spare_single_values(model.train())
        batches, total = self.batches(seed, round), 0.0
        for rows in batches:
            x, y = self.x[rows], self.y[rows]
            loss, penalty = objective(x, y) if objective else (self.loss(model(x), y), 0)
            total += loss.item() * self.predictions(y)
            gradient = flat(slopes(loss + penalty, parameters))
            if rho and gradient.any():
                gradient = self._gradient_at(model, rho * gradient / gradient.norm(), x, y)
            if shift is not None:
                gradient = gradient + shift
            if limit := option("clip_norm"):
                gradient = gradient * min(1, limit / gradient.norm())
            for parameter, piece in zip(parameters, unflat(gradient, parameters), strict=True):
                parameter.grad = piece
            optimizer.step()
        self.last_loss = total / max(1, sum(self.predictions(self.y[rows]) for rows in batches))
        return len(batches)

    def _gradient_at(self, model, offset, x, y):
        model = copy.deepcopy(model)
        parameters = trained(model)
        for parameter, piece in zip(parameters, unflat(offset, parameters), strict=True):
            parameter.data += piece
        return flat(torch.autograd.grad(self.loss(model(x), y), parameters))

    def gradient(self, model, layer=""):
        """Of the mean loss over all samples, in stored order, changing nothing."""
        loss, measured = 0, copy.deepcopy(model)
        spare_single_values(measured)
        training = [norm for norm in norms(measured.train()) if norm.training]
        measured.eval()
        for norm in training:
            norm.train()
        for x, y in zip(self.x.split(self.batch_size), self.y.split(self.batch_size), strict=True):
            fresh = {name: buffer.clone() for name, buffer in model.named_buffers()}
            f = torch.func.functional_call(measured, fresh, x)
            loss = loss + self.loss(f, y) * self.predictions(y) / max(1, self.weight)
        return flat(slopes(loss, trained(measured.get_submodule(layer))))
