"""Train a new head on the target, over frozen features or together with them."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hpcfl.clock import Clock
from hpcfl.config.schema import FinetuneOptions
from hpcfl.data.store import Store
from hpcfl.engine import evaluation
from hpcfl.engine.feed import Feed
from hpcfl.engine.hardware import Hardware
from hpcfl.engine.optimizer import Optimizer
from hpcfl.errors import DivergedError, InputError
from hpcfl.keys import generator, key
from hpcfl.models.network import Network, row_major
from hpcfl.models.seeding import seeded
from hpcfl.mpi.world import World
from hpcfl.parts.checks import sample_losses
from hpcfl.parts.tasks import Samples, Task
from hpcfl.stacking.plain import one_value_rule


@dataclass(frozen=True)
class Finetuned:
    scores: dict[str, float]
    """The task's metrics on the test split, and `validation_...` on that one."""
    weights: dict[str, Tensor]
    """On rank 0: the new head, or under `full` the whole model."""


class Target:
    """One target domain, ready to fine-tune whatever weights are in the network."""

    def __init__(
        self,
        store: Store,
        place: str,
        network: Network,
        task: Task,
        options: FinetuneOptions,
        seed: int,
        hardware: Hardware,
    ) -> None:
        network.inputs.check(store, place)
        if not network.ends_with_head:
            raise InputError(
                f"{place}: fine-tuning replaces the model's head, so the output must be that "
                "Linear layer's; name it in model.head, or remove what follows it"
            )
        self._place, self._network, self._task, self._options = place, network, task, options
        self._seed, self._hardware = seed, hardware
        self.name = place.partition(".")[2] or None
        """Of a further target."""
        self._outputs = task.outputs(store.shapes, store.class_count)
        self._feeds = {
            name: Feed(store.splits[name], network.inputs, hardware, Clock())
            for name in ("train", "validation", "test")
            if name in store.splits
        }
        self._rows = {name: np.arange(len(feed.split)) for name, feed in self._feeds.items()}
        if options.shots:
            self._rows["train"] = self._few(store, options.shots)

    def finetune(self, world: World, mode: str) -> Finetuned:
        """Features are computed across the ranks. One rank trains, so the bits are the same."""
        features = self._extract(world) if mode == "head" else {}
        weights: dict[str, Tensor] = {}

        def train() -> dict[str, float]:
            with seeded(key(self._seed, "finetune"), self._hardware.device):
                head = nn.Linear(self._network.head.in_features, self._outputs)
                head.to(self._hardware.device, self._hardware.dtype)
                if mode == "head":
                    return self._train_head(head, features, weights)
                return self._train_all(head, weights)

        scores = world.first(train)
        if not all(math.isfinite(scores.get(name, 0)) for name in ("loss", "validation_loss")):
            raise DivergedError(
                f"fine-tuning on {self._place} diverged: its loss on held-out data is not finite; "
                "lower finetune.lr, or scale the data"
            )
        return Finetuned(scores, weights)

    def _extract(self, world: World) -> dict[str, dict[str, Tensor]]:
        """On rank 0, each split's arrays with features in the place of `x`."""
        network, splits = self._network, {}

        def extract(samples: Samples) -> dict[str, np.ndarray]:
            arrays = {**samples, "x": network.features(samples)}
            return {name: array.cpu().numpy() for name, array in arrays.items()}

        for name, feed in self._feeds.items():
            numbered = evaluation.chunks(self._rows[name], evaluation.chunk_size(network))
            own = numbered[world.rank :: world.size]
            shares = world.collect(evaluation.each_chunk(feed, own, network, extract))
            if chunks := evaluation.in_order(shares):
                splits[name] = {
                    k: feed.put(np.concatenate([c[k] for c in chunks])) for k in chunks[0]
                }
        return splits

    def _train_head(
        self, head: nn.Linear, splits: dict[str, dict[str, Tensor]], weights: dict[str, Tensor]
    ) -> dict[str, float]:
        train, put = splits.pop("train"), self._feeds["train"].put
        self._fit(head, head, lambda rows: {k: v[put(rows)] for k, v in train.items()})
        weights.update(
            {f"{self._network.head_name}.{k}": v.cpu() for k, v in head.state_dict().items()}
        )
        return _named({name: self._score_head(head, samples) for name, samples in splits.items()})

    @torch.no_grad()
    def _score_head(self, head: nn.Linear, samples: Samples) -> dict[str, float]:
        count, step = len(samples["x"]), evaluation.rows_for(self._outputs)
        pieces = (
            {k: v[at : at + step] for k, v in samples.items()} for at in range(0, count, step)
        )
        sums = (evaluation.sums(self._task, head(piece["x"]), piece) for piece in pieces)
        return evaluation.summarise(self._task, sums, count)

    def _train_all(self, head: nn.Linear, weights: dict[str, Tensor]) -> dict[str, float]:
        network, feed = copy.deepcopy(self._network), self._feeds["train"]
        network.head.weight, network.head.bias = head.weight, head.bias
        network.module.train()
        with one_value_rule(network):
            self._fit(network.module, head, lambda rows: feed.samples(self._rows["train"][rows]))
        weights.update(network.export())
        held_out = {name: feed for name, feed in self._feeds.items() if name != "train"}
        return _named(
            {k: evaluation.evaluate(network, self._task, f, World()) for k, f in held_out.items()}
        )

    @torch.enable_grad()
    def _fit(
        self, model: nn.Module, head: nn.Module, read: Callable[[np.ndarray], Samples]
    ) -> None:
        options, in_head = self._options, {id(p) for p in head.parameters()}
        parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = [
            (
                Optimizer(options.optimizer, lr, options.momentum, options.weight_decay),
                [name for name, p in parameters.items() if (id(p) in in_head) == is_head],
            )
            for lr, is_head in ((options.lr, True), (options.features_lr, False))
        ]
        for rows in self._batches():
            samples = read(rows)
            loss = sample_losses(self._task, model(row_major(samples["x"])), samples).mean()
            found = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
            gradients = dict(zip(parameters, found, strict=True))
            for optimizer, names in groups:
                optimizer.step(parameters, {name: gradients[name] for name in names})
        if not all(p.isfinite().all() for p in parameters.values()):
            raise DivergedError(f"fine-tuning on {self._place} diverged; lower finetune.lr")

    def _batches(self) -> Iterator[np.ndarray]:
        samples, size = len(self._rows["train"]), self._options.batch_size
        epochs = self._options.epochs or max(20, math.ceil(500 / math.ceil(samples / size)))
        for epoch in range(epochs):
            order = generator(self._seed, "finetune", epoch).permutation(samples)
            yield from np.split(order, range(size, samples, size))

    def _few(self, store: Store, shots: int) -> np.ndarray:
        if store.classes is None:
            raise InputError("finetune.shots: counts samples of a class, and this task has none")
        order = generator(self._seed, "shots").permutation(self._rows["train"])
        labels = store.splits["train"].take("y", order)
        counts = np.bincount(labels, minlength=len(store.classes))
        if counts.min() < shots:
            raise InputError(
                f"finetune.shots: class {store.classes[counts.argmin()]!r} of {self._place} has "
                f"only {counts.min()} training samples; lower shots"
            )
        return np.sort(np.concatenate([order[labels == c][:shots] for c in range(len(counts))]))


def _named(scores: dict[str, dict[str, float]]) -> dict[str, float]:
    return scores["test"] | {f"validation_{k}": v for k, v in scores.get("validation", {}).items()}
