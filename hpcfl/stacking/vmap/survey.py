"""Watch a module run under vmap, and refuse what a comparison of values could miss.

A stack pads a client's batch with further samples, and its texts with further positions. And it
runs the module's Python once for all clients. So the module must treat each sample by itself, pass
over padding, and keep nothing from one call to the next.
"""

import gc
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpcfl.models.network import Network
from hpcfl.stacking.operations import NotStackable
from hpcfl.stacking.tracing import random_states
from hpcfl.stacking.vmap.runner import Findings, Tensors, VmapRunner
from hpcfl.stacking.vmap.watch import Watch, leaves

Run = Callable[[Tensors, bool], Tensor]
"""From samples, and whether to train, to the runner's output for a stack of one client."""

_BUDGET = 1 << 25
"""The most activations of a trial with a large batch or a long text."""
_MIXES = "forward mixes the samples of a batch"


def survey(network: Network, runner: VmapRunner, run: Run, batch_size: int) -> Findings:
    """Raises NotStackable. The network is a copy, in float64."""
    trials, takes_one = _Trials(network, runner, run), True
    for training in (False, True):
        three = network.examples(3)
        first, attributes = trials.watch(three, training), _attributes(network.module)
        again = trials.watch(three, training)
        if first.operations != again.operations or _attributes(network.module) != attributes:
            raise NotStackable("forward keeps something from one call to the next")
        stored = first.stored // 3 + 1
        many = max(5, min(batch_size, _BUDGET // stored))
        _require_alike(first, trials.watch(network.examples(many), training))
        takes_one &= trials.with_one_sample(first, training) and not first.shares_draws
        trials.with_a_spoilt_sample(three, training)
    if network.inputs.ragged and network.inputs.trims:
        stored = trials.with_more_padding(stored)
    return Findings(stored, len(first.operations), first.branches, takes_one, first.has_float32)


class _Trials:
    def __init__(self, network: Network, runner: VmapRunner, run: Run) -> None:
        self._network, self._runner, self._run = network, runner, run

    def watch(self, samples: Tensors, training: bool) -> Watch:
        watch = Watch(self._network, self._runner.statistics, len(samples["x"]))
        self._runner.watcher, before = watch.following, random_states()
        watch.output = self._run(samples, training).detach()[0]
        if watch.fault:  # The module may have caught it.
            raise watch.fault
        if random_states() != before:
            raise NotStackable("forward draws random numbers of its own")
        if watch.has_survivors():
            gc.collect()  # They may only be in a cycle of references.
        if watch.has_survivors():
            raise NotStackable("forward keeps a tensor from one call to the next")
        return watch

    def with_one_sample(self, three: Watch, training: bool) -> bool:
        """Returns whether the module takes it. If not, it may still never meet one."""
        samples = self._network.examples(1)
        if self._network.inputs.ragged:  # A lone text has no padding, and forward may notice.
            thrice = {name: torch.cat([array] * 3) for name, array in samples.items()}
            three = self.watch(thrice, training)
        try:
            one = self.watch(samples, training)
        except (RuntimeError, ValueError, IndexError):
            return False
        _require_alike(three, one)
        return one.output.shape == (1, *three.output.shape[1:])

    def with_a_spoilt_sample(self, samples: Tensors, training: bool) -> None:
        """NaN gets through clamps and zero weights, which hide a mixing of ordinary values."""
        if samples["x"].is_floating_point():
            x = samples["x"].clone()
            x[[0, 2]] = torch.nan
            spoilt = self.watch(samples | {"x": x}, training).output[1].isnan()
            if spoilt.any() and (spoilt & ~self.watch(samples, training).output[1].isnan()).any():
                raise NotStackable(_MIXES)

    def with_more_padding(self, stored: int) -> int:
        """Returns what a sample stores, now for the full length."""
        samples, full = self._network.examples(1), self._network.inputs.shape[0]
        # In a maximum over the positions, padding would seldom win against a longer text.
        self._padded(self._network.examples(2, 1), min(full, 4))
        long = min(full, samples["x"].shape[1] * max(2, _BUDGET // stored))
        return self._padded(samples, long).stored * full // long

    def _padded(self, samples: Tensors, width: int) -> Watch:
        x = samples["x"]
        padded = F.pad(x, (0, width - x.shape[1]), value=self._network.inputs.padding)
        ours, theirs = self.watch(samples | {"x": padded}, True), self.watch(samples, True).output
        found = ours.output[tuple(map(slice, theirs.shape))]
        if found.shape != theirs.shape or not torch.allclose(found, theirs, 1e-4, 1e-5, True):
            raise NotStackable("forward gives other results for a text when more padding follows")
        return ours


def _require_alike(first: Watch, second: Watch) -> None:
    """For two sizes of batch: the same operations, on tensors that grow in proportion."""

    def in_proportion(a: Any, b: Any) -> bool:
        return type(a) is type(b) is int and a * second.samples == b * first.samples

    for a, b in zip(first.operations, second.operations, strict=False):
        counts = [(o.name, len(o.settings), len(o.sizes)) for o in (a, b)]
        settings = zip(a.settings, b.settings, strict=True)
        if counts[0] != counts[1] or not all(x == y or in_proportion(x, y) for x, y in settings):
            raise NotStackable(f"forward depends on the size of the batch, at {a.name}")
        if a.reach != b.reach or not all(map(in_proportion, a.sizes, b.sizes)):
            raise NotStackable(f"{_MIXES}, in {a.name}")
    if len(first.operations) != len(second.operations):
        raise NotStackable("forward depends on the size of the batch")


def _attributes(module: nn.Module) -> list[Any]:
    """The plain values in a module's own attributes, in a form that can be compared."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return None if isinstance(value, nn.Parameter) else repr(value.sum().item())
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, np.random.Generator | np.random.RandomState | torch.Generator):
            return pickle.dumps(value)
        return repr(value) if isinstance(value, int | float | str | np.number) else None

    built_in = vars(nn.Module())
    own = [v for layer in module.modules() for k, v in vars(layer).items() if k not in built_in]
    return [plain(value) for value in leaves(own)]
