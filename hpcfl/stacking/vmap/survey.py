"""Watch a module run under vmap, and refuse what a comparison of values could miss.

A stack pads a client's batch with further samples, and its texts with further positions. And it
runs the module's Python once for all clients. So the module must treat each sample by itself, pass
over padding, and keep nothing from one call to the next.
"""

import enum
import gc
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hpcfl.data.inputs import LENGTH
from hpcfl.models.network import Network
from hpcfl.stacking.operations import NotStackable
from hpcfl.stacking.tracing import FACTS, name_of, random_states
from hpcfl.stacking.vmap import rules
from hpcfl.stacking.vmap.draws import DRAWS, FixedDraws
from hpcfl.stacking.vmap.runner import Tensors, VmapRunner

Run = Callable[[Tensors, bool], Tensor]
"""From samples, and whether to train, to the runner's output for a stack of one client."""

_BUDGET = 1 << 25
"""The most activations of a trial with a large batch or a long text."""
_TAKE_ONLY_A_FORM = ("to", "type_as", "expand_as", "view_as", "reshape_as")
"""Of each argument but the first, these read no value."""
_VIEWS = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "to"),
    *("transpose", "permute", "T", "mT", "__getitem__", "chunk", "split", "unbind"),
)
_MIXES = "forward mixes the samples of a batch"


class _From(enum.Flag):
    """What a tensor was worked out from."""

    CONSTANTS = 0
    LENGTHS = enum.auto()
    SAMPLES = enum.auto()
    WEIGHTS = enum.auto()
    DRAWS = enum.auto()


@dataclass(frozen=True)
class _Operation:
    name: str
    settings: list[Any]
    """Its arguments that are no tensors."""
    sizes: list[int]
    """Of its results that come from the samples."""


@dataclass(frozen=True)
class Findings:
    stored: int
    """How many values one sample of full length writes to memory."""
    has_float32: bool
    """Whether forward rounds to it, although the weights are in float64."""


def survey(network: Network, runner: VmapRunner, run: Run, batch_size: int) -> Findings:
    """Raises NotStackable. The network is a copy, in float64."""
    for name, layer in network.module.named_modules():
        hooked = any(p._backward_hooks for p in layer.parameters(recurse=False))
        if hooked or layer._backward_hooks or layer._backward_pre_hooks:
            raise NotStackable(f"the layer {name or type(layer).__name__} has a hook on a gradient")
    trials = _Trials(network, runner, run)
    for training in (False, True):
        three = network.examples(3)
        first, attributes = trials.watch(three, training), _attributes(network.module)
        again = trials.watch(three, training)
        if first.operations != again.operations or _attributes(network.module) != attributes:
            raise NotStackable("forward keeps something from one call to the next")
        stored = first.stored // 3 + 1
        many = max(5, min(batch_size, _BUDGET // stored))
        _require_alike(first, trials.watch(network.examples(many), training))
        trials.with_one_sample(first, training)
        trials.with_a_spoilt_sample(three, training)
    if network.inputs.ragged and network.inputs.trims:
        stored = trials.with_more_padding(stored)
    return Findings(stored, first.has_float32)


class _Trials:
    def __init__(self, network: Network, runner: VmapRunner, run: Run) -> None:
        self._network, self._runner, self._run = network, runner, run

    def watch(self, samples: Tensors, training: bool) -> "_Watch":
        watch = _Watch(self._network, self._runner.statistics, len(samples["x"]))
        self._runner.watcher, before = watch.following, random_states()
        watch.output = self._run(samples, training).detach()[0]
        if watch.fault:  # The module may have caught it.
            raise watch.fault
        if random_states() != before:
            raise NotStackable("forward draws random numbers of its own")
        if watch.has_survivors() and (gc.collect(), watch.has_survivors())[1]:
            raise NotStackable("forward keeps a tensor from one call to the next")
        return watch

    def with_one_sample(self, three: "_Watch", training: bool) -> None:
        samples = self._network.examples(1)
        if self._network.inputs.ragged:  # A lone text has no padding, and forward may notice.
            thrice = {name: torch.cat([array] * 3) for name, array in samples.items()}
            three = self.watch(thrice, training)
        try:
            one = self.watch(samples, training)
        except (RuntimeError, ValueError, IndexError):
            return  # A module that fails on one sample is of use where no batch has only one.
        _require_alike(three, one)

    def with_a_spoilt_sample(self, samples: Tensors, training: bool) -> None:
        """NaN gets through clamps and zero weights, which hide a mixing of ordinary values."""
        if samples["x"].is_floating_point():
            x = samples["x"].clone()
            x[[0, 2]] = torch.nan
            if self.watch(samples | {"x": x}, training).output[1].isnan().any():
                if not self.watch(samples, training).output[1].isnan().any():
                    raise NotStackable(_MIXES)

    def with_more_padding(self, stored: int) -> int:
        """Returns what a sample stores, now for the full length."""
        inputs, samples = self._network.inputs, self._network.examples(1)
        short, full = samples["x"].shape[1], inputs.shape[0]
        long = min(full, short * max(2, _BUDGET // stored))
        padded = samples | {"x": F.pad(samples["x"], (0, long - short), value=inputs.padding)}
        ours, theirs = self.watch(padded, True), self.watch(samples, True).output
        found = ours.output[tuple(map(slice, theirs.shape))]
        if found.shape != theirs.shape or not torch.allclose(found, theirs, 1e-4, 1e-5, True):
            raise NotStackable("forward gives other results for a text when more padding follows")
        return ours.stored * full // long


def _require_alike(first: "_Watch", second: "_Watch") -> None:
    """For two sizes of batch: the same operations, on tensors that grow in proportion."""

    def in_proportion(a: Any, b: Any) -> bool:
        return type(a) is type(b) is int and a * second.samples == b * first.samples

    for a, b in zip(first.operations, second.operations, strict=False):
        counts = [(o.name, len(o.settings), len(o.sizes)) for o in (a, b)]
        settings = zip(a.settings, b.settings, strict=True)
        if counts[0] != counts[1] or not all(x == y or in_proportion(x, y) for x, y in settings):
            raise NotStackable(f"forward depends on the size of the batch, at {a.name}")
        if not all(map(in_proportion, a.sizes, b.sizes)):
            raise NotStackable(f"{_MIXES}, in {a.name}")
    if len(first.operations) != len(second.operations):
        raise NotStackable("forward depends on the size of the batch")


class _Watch(TorchFunctionMode):
    """Follows what each tensor of one forward pass comes from."""

    output: Tensor

    def __init__(self, network: Network, statistics: set[str], samples: int) -> None:
        super().__init__()
        self._network, self._statistics, self.samples = network, statistics, samples
        self._origins: Any = WeakIdKeyDictionary()
        self._forbidden: dict[int, str] = {}
        self.operations: list[_Operation] = []
        self.stored, self.has_float32 = 0, False
        self.fault: NotStackable | None = None

    @contextmanager
    def following(self, samples: Tensors) -> Iterator[None]:
        """Inside vmap, when the module holds the mapped weights."""
        own = self._network.tensors()
        for name, array in samples.items():
            self._origins[array] = _From.LENGTHS if name == LENGTH else _From.SAMPLES
        for _, weight in self._network.module.named_parameters():
            if not isinstance(weight, nn.Parameter):
                self._origins[weight] = _From.WEIGHTS
        self._forbidden = {id(own[name]): name for name in self._statistics}
        versions = {name: tensor._version for name, tensor in own.items()}
        with FixedDraws(), self:
            yield
        now = self._network.tensors()
        for name in own.keys() | now.keys():
            if own.get(name) is not now.get(name) or own[name]._version != versions[name]:
                raise NotStackable(f"forward changes {name}")

    def has_survivors(self) -> bool:
        return any(origin is not _From.LENGTHS for origin in self._origins.values())

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in FACTS:
            return function(*args, **kwargs)
        given, origin = list(_leaves((args, kwargs))), _From.CONSTANTS
        tensors = [value for value in given if isinstance(value, Tensor)]
        if name in DRAWS:
            origin = _From.DRAWS
        elif not (name.startswith("new_") or name.endswith("_like")):
            for tensor in tensors[: 1 if name in _TAKE_ONLY_A_FORM else None]:
                origin |= self._origins.get(tensor, _From.CONSTANTS)
        self._inspect(function, name, tensors, origin)
        # The runner keeps padding out of BatchNorm's statistics, so that mixing does no harm.
        result = args[1] * 1 if function is rules.batch_norm else function(*args, **kwargs)
        if origin:
            written = tensors[:1] if name == "__setitem__" else _leaves(result)
            settings = [v for v in given if isinstance(v, int | float | str) and v == v]
            self._note(name, settings, [t for t in written if isinstance(t, Tensor)], origin)
        return result

    def _inspect(self, function: Any, name: str, tensors: list[Tensor], origin: _From) -> None:
        fault = None
        if statistic := next(filter(None, (self._forbidden.get(id(t)) for t in tensors)), None):
            fault = f"forward reads or changes {statistic} outside its layer"
        elif function in rules.READS and origin & ~_From.LENGTHS:
            fault = "forward branches on the value of a tensor, or takes a Python number from one"
        elif name in ("requires_grad", "grad_fn", "__set__") and origin:
            fault = "forward asks whether a tensor has a gradient, or replaces its data"
        if fault:
            self.fault = NotStackable(fault)
            raise self.fault

    def _note(self, name: str, settings: list[Any], results: list[Tensor], origin: _From) -> None:
        for tensor in results:
            self._origins[tensor] = origin | self._origins.get(tensor, _From.CONSTANTS)
        of_samples = results if _From.SAMPLES in origin else []
        self.operations.append(_Operation(name, settings, [t.numel() for t in of_samples]))
        self.stored += 0 if name in _VIEWS else sum(t.numel() for t in of_samples)
        self.has_float32 |= any(t.dtype == torch.float32 for t in of_samples)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for member in value:
            yield from _leaves(member)
    else:
        yield value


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
    return [plain(value) for value in _leaves(own)]
