"""Fine-tuning in steps of an optimiser, as opposed to the probe that is solved."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hpcfl.config.schema import FinetuneOptions
from hpcfl.engine.optimizer import Optimizer
from hpcfl.errors import DivergedError, HpcflError, is_out_of_memory
from hpcfl.heartbeat import beat
from hpcfl.keys import generator
from hpcfl.parts.checks import mean_loss
from hpcfl.parts.tasks import Samples, Task

Forward = Callable[[np.ndarray], tuple[Tensor, Samples]]
"""From places among the training samples to their outputs and their arrays."""


@dataclass(frozen=True)
class TargetSteps:
    options: FinetuneOptions
    task: Task
    samples: int
    """How many train."""
    seed: int
    place: str

    @torch.enable_grad()
    def fit(self, model: nn.Module, head: list[nn.Parameter], forward: Forward) -> None:
        options, in_head = self.options, {id(p) for p in head}
        parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = [
            (
                Optimizer(options.optimizer, lr, options.momentum, options.weight_decay),
                lr,
                [name for name, p in parameters.items() if (id(p) in in_head) == is_head],
            )
            for lr, is_head in ((options.lr, True), (options.features_lr, False))
        ]
        for share, places in self._batches():
            gradients = self._gradients(parameters, forward, places)
            for optimizer, lr, names in groups:
                optimizer.lr = lr * share
                optimizer.step(parameters, {name: gradients[name] for name in names})
            beat()
        if not all(p.isfinite().all() for p in parameters.values()):
            raise DivergedError(f"fine-tuning on {self.place} diverged; lower finetune.lr")

    def _gradients(
        self, parameters: dict[str, nn.Parameter], forward: Forward, places: np.ndarray
    ) -> dict[str, Tensor]:
        try:
            loss = mean_loss(self.task, *forward(places))
            found = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise HpcflError(
                f"out of memory while fine-tuning on {self.place}; lower finetune.batch_size"
            ) from error
        return dict(zip(parameters, found, strict=True))

    def _batches(self) -> Iterator[tuple[float, np.ndarray]]:
        """Each with the share of the full rates that its step takes."""
        samples, size = self.samples, self.options.batch_size
        steps = math.ceil(samples / size)
        rising = steps * (self.options.warmup or 0) or 1
        for epoch in range(self.options.epochs or max(20, math.ceil(500 / steps))):
            order = generator(self.seed, "finetune", epoch).permutation(samples)
            batches = np.split(order, range(size, samples, size))
            for step, places in enumerate(batches, 1 + epoch * steps):
                yield min(1.0, step / rising), places
