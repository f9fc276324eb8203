"""Follow what each tensor of one forward pass comes from, and which share their memory."""

import enum
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hpcfl.data.inputs import LENGTH
from hpcfl.models.network import Network
from hpcfl.stacking.operations import NotStackable
from hpcfl.stacking.tracing import FACTS, name_of
from hpcfl.stacking.vmap import rules
from hpcfl.stacking.vmap.draws import DRAWS, DROPOUTS, FixedDraws

_TAKE_ONLY_A_FORM = ("to", "type_as", "expand_as", "view_as", "reshape_as")
"""Of each argument but the first, these read no value."""
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous")
"""Whether these copy depends on the layout in memory, and a stack's is not the module's."""
_VIEWS = (
    *("unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "detach", "data", "diagonal"),
    *("transpose", "permute", "movedim", "swapaxes", "t", "T", "mT", "unfold"),
    *("__getitem__", "select", "narrow", "chunk", "split", "unbind"),
)
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "flip"), 1),
    **dict.fromkeys(("sort", "argsort", "cumsum_"), 1),
    **dict.fromkeys(("roll", "topk", "diff"), 2),
}
"""These move values along an axis and keep the size. The number is that argument's place."""
_ASSIGNMENTS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "mod")
}


class _From(enum.Flag):
    CONSTANTS = 0
    LENGTHS = enum.auto()
    SAMPLES = enum.auto()
    WEIGHTS = enum.auto()
    DRAWS = enum.auto()


@dataclass(eq=False)
class _Memory:
    """That of a tensor and its views. A reshape has its own, but joins its source's `family`."""

    owner: str | None = None
    """The name of the parameter or the buffer that it belongs to."""
    family: list["_Memory"] = field(default_factory=list)
    may_be_stale: bool = False
    """Whether another of the family has been written to since."""

    def __post_init__(self) -> None:
        self.family.append(self)


@dataclass(frozen=True)
class Operation:
    name: str
    settings: list[Any]
    """Its arguments that are no tensors."""
    sizes: list[int]
    """Of its results that come from the samples."""
    reach: int
    """The length of the axis along which it moves values of the samples, or 0."""


class Watch(TorchFunctionMode):
    output: Tensor

    def __init__(self, network: Network, statistics: set[str], samples: int) -> None:
        super().__init__()
        self._network, self._statistics, self.samples = network, statistics, samples
        self._origins: Any = WeakIdKeyDictionary()
        self._memories: Any = WeakIdKeyDictionary()
        self.operations: list[Operation] = []
        """Those that use more than constants."""
        self.stored, self.has_float32 = 0, False
        self.branches = False
        """Whether it takes a Python number from the lengths."""
        self.shares_draws = False
        """Whether one draw may count for several samples, or depend on a sample's place."""
        self.fault: NotStackable | None = None

    @contextmanager
    def following(self, samples: Mapping[str, Tensor]) -> Iterator[None]:
        """Inside vmap, when the module holds the mapped weights."""
        own = self._network.tensors()
        for name, array in samples.items():
            self._origins[array] = _From.LENGTHS if name == LENGTH else _From.SAMPLES
        for name, weight in self._network.module.named_parameters():
            if not isinstance(weight, nn.Parameter):
                self._origins[weight], self._memories[weight] = _From.WEIGHTS, _Memory(name)
        for name, buffer in self._network.module.named_buffers():
            self._memories[buffer] = _Memory(name)
        with FixedDraws(), self:
            yield
        now = self._network.tensors()
        for name in own | now:
            if own.get(name) is not now.get(name):
                self._refuse(f"forward changes {name}")

    def has_survivors(self) -> bool:
        return any(origin is not _From.LENGTHS for origin in self._origins.values())

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in FACTS:
            return function(*args, **kwargs)
        given, origin = list(leaves((args, kwargs))), _From.CONSTANTS
        tensors = [value for value in given if isinstance(value, Tensor)]
        read = tensors[: 1 if name in _TAKE_ONLY_A_FORM else None]
        if name.startswith("new_") or name.endswith("_like"):
            read = []
        for tensor in read:
            origin |= self._origins.get(tensor, _From.CONSTANTS)
            self._read(tensor)
        if function in rules.READS and origin & ~_From.LENGTHS:
            self._refuse("forward branches on a tensor's value, or takes a Python number from one")
        self.branches |= function in rules.READS and bool(origin)
        if name in ("requires_grad", "grad_fn") and origin:
            self._refuse("forward asks whether a tensor has a gradient")
        target = kwargs.get("out", args[:1] if _writes(name, kwargs) else ())
        written = [value for value in leaves(target) if isinstance(value, Tensor)]
        for tensor in written:
            self._write(tensor)
        # The runner keeps padding out of BatchNorm's statistics, so that mixing does no harm.
        result = args[1] * 1 if function is rules.batch_norm else function(*args, **kwargs)
        results = written or [value for value in leaves(result) if isinstance(value, Tensor)]
        if name in _VIEWS or name in _RESHAPES:
            self._share(tensors[0], results, certainly=name in _VIEWS)
        elif _From.SAMPLES in origin:
            self.stored += sum(t.numel() for t in results if all(t is not g for g in tensors))
        if function is rules.recur:  # Its gates and states at each position.
            self.stored += 8 * args[0].num_layers * results[0].numel()
        if name in DRAWS:
            origin |= _From.DRAWS
        self.shares_draws |= name in DRAWS or (function in DROPOUTS and _From.SAMPLES not in origin)
        if origin:
            settings = [v for v in given if isinstance(v, int | float | str) and v == v]
            moves = name in _ALONG and _From.SAMPLES in origin
            self._note(name, settings, results, origin, _reach(name, args, kwargs) if moves else 0)
        return result

    def _refuse(self, reason: str) -> NoReturn:
        self.fault = NotStackable(reason)
        raise self.fault

    def _read(self, tensor: Tensor) -> None:
        if memory := self._memories.get(tensor):
            if memory.owner in self._statistics:
                self._refuse(f"forward reads or changes {memory.owner} outside its layer")
            if memory.may_be_stale:
                self._refuse("forward overwrites a tensor, and then reads a reshaped form of it")

    def _write(self, tensor: Tensor) -> None:
        if memory := self._memories.get(tensor):
            if memory.owner:
                self._refuse(f"forward changes {memory.owner}")
            for other in memory.family:
                other.may_be_stale = other is not memory

    def _share(self, source: Tensor, results: list[Tensor], certainly: bool) -> None:
        memory = self._memories.setdefault(source, _Memory())
        for tensor in results:
            own = memory if certainly else _Memory(memory.owner, memory.family)
            self._memories.setdefault(tensor, own)

    def _note(
        self, name: str, settings: list[Any], results: list[Tensor], origin: _From, reach: int
    ) -> None:
        for tensor in results:
            self._origins[tensor] = origin | self._origins.get(tensor, _From.CONSTANTS)
        of_samples = results if _From.SAMPLES in origin else []
        self.operations.append(Operation(name, settings, [t.numel() for t in of_samples], reach))
        self.has_float32 |= any(t.dtype == torch.float32 for t in of_samples)


def leaves(value: Any) -> Iterator[Any]:
    """All that is inside lists, tuples, dicts and slices."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for member in value:
            yield from leaves(member)
    else:
        yield value


def _reach(name: str, args: Any, kwargs: Mapping[str, Any]) -> int:
    x, place = args[0] if args else kwargs["input"], _ALONG[name]
    given = args[place:] if name == "flip" else args[place : place + 1]
    axes = list(leaves(given or [kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs]))
    if not x.ndim or (name == "roll" and not axes):
        return x.numel()
    return math.prod(x.shape[axis] for axis in axes or [-1])


def _writes(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether the operation overwrites its first argument."""
    if name.endswith("__"):
        return name in _ASSIGNMENTS or name in ("__setitem__", "__set__")
    return name.endswith("_") or bool(kwargs.get("inplace"))
