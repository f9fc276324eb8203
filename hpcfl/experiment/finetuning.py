"""Train a new head on the target, over frozen features or together with them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpcfl.clock import Clock
from hpcfl.config.schema import FinetuneOptions
from hpcfl.data.store import Store
from hpcfl.engine import evaluation
from hpcfl.engine.feed import Feed
from hpcfl.engine.hardware import Hardware
from hpcfl.engine.pooled import added_metrics
from hpcfl.engine.tally import Tally
from hpcfl.errors import DivergedError, InputError
from hpcfl.experiment.convex_head import HeadLoss
from hpcfl.experiment.feature_rows import FeatureRows
from hpcfl.experiment.linear_probe import CHOSEN_L2, LinearProbe, every_fifth
from hpcfl.experiment.target_head import TargetHead
from hpcfl.experiment.target_steps import TargetSteps
from hpcfl.experiment.target_trial import TargetTrial, try_highest_token
from hpcfl.keys import generator, key
from hpcfl.models.cut import CUT_HEAD
from hpcfl.models.discovery import blaming_the_model
from hpcfl.models.heads import Head
from hpcfl.models.network import Network, row_major
from hpcfl.models.new_head import calling_with
from hpcfl.models.seeding import seeded
from hpcfl.mpi.world import World
from hpcfl.newer import member
from hpcfl.parts.class_weights import with_class_weights
from hpcfl.parts.tasks import Samples, Task
from hpcfl.stacking.plain import one_value_rule

Scores = dict[str, float]


@dataclass(frozen=True)
class Finetuned:
    scores: Scores
    """The task's metrics on the test split, and `validation_...` on that one."""
    weights: dict[str, Tensor]
    """On rank 0: the new head, or under `full` the whole model. Frozen weights are no copies."""
    tally: Tally
    """On rank 0: the predictions on the test split."""
    warnings: list[str]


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
        probed: bool = False,
        metrics: Sequence[str] | None = None,
    ) -> None:
        """`probed`: whether a head is also trained during pretraining.

        `metrics` is `evaluate.metrics`.
        """
        network.inputs.check(store, place)
        _check_arrays(network, store, place)
        self._place, self._network, self._task, self._options = place, network, task, options
        self._seed, self._hardware, self._classes = seed, hardware, store.classes
        self.name = place.partition(".")[2] or None
        """Of a further target."""
        self._feeds = {
            name: Feed(store.splits[name], network.inputs, hardware, Clock())
            for name in ("train", "validation", "test")
            if name in store.splits
        }
        self._rows = {name: np.arange(len(feed.split)) for name, feed in self._feeds.items()}
        if options.shots:
            self._rows["train"] = self._few(store, options.shots)
        try_highest_token(network, self._feeds.values(), place)
        outputs = task.outputs(store.shapes, store.class_count)
        self.added = added_metrics(task, metrics, store.class_count, outputs)
        trained_task = with_class_weights(
            task,
            options.class_weights,
            f"finetune.class_weights, on {place}",
            store.classes or (),
            lambda: store.splits["train"].take("y", self._rows["train"]),
            (hardware.device, hardware.dtype),
        )
        sizes = {name: len(rows) for name, rows in self._rows.items()}
        self._steps = TargetSteps(options, trained_task, sizes["train"], seed, place)
        with blaming_the_model(f"on the samples of {place}"), seeded(0, hardware.device):
            two, mode = (
                self._read(np.arange(2) % sizes["train"]),
                "head" if probed else options.mode,
            )
            if options.layer is None:
                self._head = TargetHead.of(network, task, outputs, two, mode, place)
            else:
                self._head = TargetHead.on_layer(network, task, outputs, two, options.layer)
            self._on_rows = bool(self._head.cut) or network.ends_with_head
            self._probe = None
            if options.optimizer == "lbfgs":
                self._head = replace(self._head, continues=False)
                self._probe = self._linear_probe(store, trained_task)
                self._probe.check(two)
            trial = TargetTrial(
                network, self._head, task, self._read, sizes, options.batch_size, place
            )
            self._keeps_features = mode == "head" and trial.head_mode()
            if options.mode == "full":
                trial.full_mode()

    @property
    def head_facts(self) -> dict[str, Any]:
        """What a run keeps, so that the fine-tuned model can be put together again."""
        return self._head.facts()

    @property
    def warnings(self) -> list[str]:
        network, options = self._network, self._options
        if options.mode == "head" or not self._head.continues:
            return []
        if options.lr == FinetuneOptions().lr or self._in_head(network):
            return []
        return ["finetune.lr has no effect, since no head trains; set finetune.features_lr"]

    def finetune(self, world: World, mode: str) -> Finetuned:
        """Features are computed across the ranks. One rank trains, so the bits are the same."""
        features = self._extract(world) if mode == "head" and self._keeps_features else {}
        weights: dict[str, Tensor] = {}
        tally = Tally(self._classes)

        def train() -> tuple[Scores, list[str]]:
            with seeded(key(self._seed, "finetune"), self._hardware.device):
                if mode == "full":
                    return self._train_all(weights, tally), []
                head = self._head.make(self._network)
                if self._on_rows:
                    found = self._train_on_rows(head, features, tally)
                else:
                    found = self._train_in_model(head, features, tally), []
                name = CUT_HEAD if self._head.cut else self._network.head_name
                weights.update({f"{name}.{k}": v.cpu() for k, v in head.state_dict().items()})
                return found

        scores, warnings = world.first(train)
        if not all(math.isfinite(scores.get(name, 0)) for name in ("loss", "validation_loss")):
            remedy = "scale the data" if self._probe else "lower finetune.lr, or scale the data"
            raise DivergedError(
                f"fine-tuning on {self._place} diverged: its loss on held-out data is not finite; "
                + remedy
            )
        return Finetuned(scores, weights, tally, warnings)

    def _linear_probe(self, store: Store, trained_task: Task) -> LinearProbe:
        if not self._on_rows:
            dense = member(self._task, "dense")
            remedy = "use another optimiser" if dense else "name a module in finetune.layer"
            raise InputError(
                'finetune.optimizer: "lbfgs" needs a Linear head that turns one row of features '
                f"into the model's output for a sample, and this model has none; {remedy}"
            )
        strengths, rows, held_out = LinearProbe.strengths_of(self._options.l2), self._rows, None
        if len(strengths) > 1 and "validation" not in rows:
            order = generator(self._seed, "probe").permutation(len(rows["train"]))
            classes = self._task.categorical
            labels = store.splits["train"].take("y", rows["train"]) if classes else 0 * order
            held_out = every_fifth(order, labels)
        head = self._head.make(self._network)
        finish, native = self._finish(head), self._hardware.native
        loss = HeadLoss(trained_task, len(head.weight), finish, self._at_once(), native)
        return LinearProbe(loss, self._task, strengths, held_out, self._place)

    def _read(self, places: np.ndarray | slice, split: str = "train") -> Samples:
        samples = self._feeds[split].samples(self._rows[split][places])
        return samples | {"x": row_major(samples["x"])}

    def _extract(self, world: World) -> dict[str, dict[str, Tensor]]:
        """On rank 0, each split's arrays with features in the place of `x`.

        Of features for positions or pixels, only those of the training split, and no other array.
        """
        network, splits = self._network, {}

        def extract(samples: Samples) -> dict[str, np.ndarray]:
            x = self._head.features_of(network, samples)
            if network.inputs.ragged and not self._on_rows:
                x = F.pad(x, (0, 0, 0, network.inputs.shape[0] - x.shape[1]))
            arrays = {**samples, "x": x} if self._on_rows else {"x": x}
            return {name: array.cpu().numpy() for name, array in arrays.items()}

        for name in self._feeds if self._on_rows else ["train"]:
            feed = self._feeds[name]
            numbered = evaluation.chunks(self._rows[name], evaluation.chunk_size(network))
            own = numbered[world.rank :: world.size]
            shares = world.collect(evaluation.each_chunk(feed, own, network, extract))
            if chunks := evaluation.in_order(shares):
                splits[name] = {
                    k: feed.put(np.concatenate([c[k] for c in chunks])) for k in chunks[0]
                }
        return splits

    def _train_on_rows(
        self, head: Head, kept: dict[str, dict[str, Tensor]], tally: Tally
    ) -> tuple[Scores, list[str]]:
        """With one row of features for each sample, the model itself is not needed again."""
        splits = {name: self._feature_rows(name, arrays) for name, arrays in kept.items()}
        train, finish = splits.pop("train"), self._finish(head)

        def forward(places: np.ndarray) -> tuple[Tensor, Samples]:
            rows = train[places]
            return finish(head(row_major(rows.features))), rows.samples()

        @torch.no_grad()
        def score(rows: FeatureRows, tally: Tally | None = None) -> Scores:
            task, added = self._task, self.added
            parts = (
                evaluation.sums(task, finish(head(piece.features)), piece.samples(), added, tally)
                for piece in rows.pieces(self._at_once())
            )
            return evaluation.summarise(task, parts, len(rows), added, tally)

        if self._probe:
            assert isinstance(head, nn.Linear)
            l2, warnings = self._probe.fit(head, train, splits.get("validation"), score)
            chosen = {CHOSEN_L2: l2}
        else:
            self._steps.fit(head, list(head.parameters()), forward)
            chosen, warnings = {}, []
        tallies = {"test": tally}
        scores = _named({name: score(rows, tallies.get(name)) for name, rows in splits.items()})
        return scores | chosen, warnings

    def _feature_rows(self, split: str, arrays: Samples) -> FeatureRows:
        read, places = functools.partial(self._read, split=split), np.arange(len(arrays["x"]))
        return FeatureRows(arrays, places, read, self._feeds[split].put)

    def _finish(self, head: Head) -> Callable[[Tensor], Tensor]:
        return calling_with(self._network, head, self._head.outputs).finish

    def _at_once(self) -> int:
        """A task may ask for the inputs too, and they must fit in memory."""
        inputs = math.prod(self._network.inputs.shape) // 8
        return evaluation.rows_for(max(self._head.outputs, inputs))

    def _train_in_model(
        self, head: Head, kept: dict[str, dict[str, Tensor]], tally: Tally
    ) -> Scores:
        """The rest of the model is frozen and in eval mode. Kept features spare its passes."""
        network, put = self._head.network_for(self._network, "head", head), self._feeds["train"].put

        def forward(places: np.ndarray) -> tuple[Tensor, Samples]:
            samples = self._read(places)
            if not kept:
                return network(samples), samples
            width = samples["x"].shape[1] if network.inputs.ragged else None
            return network.calling.finish(head(kept["train"]["x"][put(places), :width])), samples

        self._steps.fit(head, list(head.parameters()), forward)
        return self._score(network, tally)

    def _train_all(self, weights: dict[str, Tensor], tally: Tally) -> Scores:
        head = None if self._head.continues else self._head.make(self._network)
        network = self._head.network_for(self._network, "full", head)
        in_head = self._in_head(network) if head is None else list(head.parameters())

        def forward(places: np.ndarray) -> tuple[Tensor, Samples]:
            samples = self._read(places)
            return network(samples), samples

        network.train()
        with one_value_rule(network):
            self._steps.fit(network.module, in_head, forward)
        for name, tensor in network.module.state_dict(keep_vars=True).items():
            frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            weights[name] = tensor.detach() if frozen else tensor.detach().to("cpu", copy=True)
        return self._score(network, tally)

    def _in_head(self, network: Network) -> list[nn.Parameter]:
        """Those parameters of a pretrained head that train."""
        parameters = () if self._head.width is None else network.head.parameters()
        return [p for p in parameters if p.requires_grad]

    def _score(self, network: Network, tally: Tally) -> Scores:
        held_out = {name: feed for name, feed in self._feeds.items() if name != "train"}
        score = functools.partial(
            evaluation.evaluate, network, self._task, world=World(), added=self.added
        )
        tallies = {"test": tally}
        return _named({k: score(feed, tally=tallies.get(k)) for k, feed in held_out.items()})

    def _few(self, store: Store, shots: int) -> np.ndarray:
        if store.classes is None or member(self._task, "labels") != "as given":
            raise InputError(
                "finetune.shots: counts samples of a class, and this task has none for a sample; "
                "remove it"
            )
        order = generator(self._seed, "shots").permutation(self._rows["train"])
        labels = store.splits["train"].take("y", order)
        counts = np.bincount(labels, minlength=len(store.classes))
        if counts.min() < shots:
            raise InputError(
                f"finetune.shots: class {store.classes[counts.argmin()]!r} of {self._place} has "
                f"only {counts.min()} training samples; lower shots"
            )
        return np.sort(np.concatenate([order[labels == c][:shots] for c in range(len(counts))]))


def _check_arrays(network: Network, store: Store, place: str) -> None:
    for name in network.calling.stored:
        shape = network.inputs.arrays[name][0]
        if store.shapes.get(name) != shape:
            raise InputError(
                f"{place}: the model takes the array `{name}`, of shape {shape} for a sample; "
                "add it to this data set too"
            )


def _named(scores: dict[str, dict[str, float]]) -> dict[str, float]:
    return scores["test"] | {f"validation_{k}": v for k, v in scores.get("validation", {}).items()}
