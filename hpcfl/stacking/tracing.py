"""Trace a module with torch.fx, or refuse one that does things which a trace would not show."""

import operator
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hpcfl.stacking.operations import NotStackable

FACTS = ("shape", "size", "dim", "ndim", "numel", "__len__", "device", "is_cuda", "dtype")
"""What training does not change about a tensor."""
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def trace(root: nn.Sequential) -> fx.Graph:
    """`root` holds the module, and nothing else."""
    for name, module in root[0].named_modules():
        name = name or type(module).__name__
        parameters = module.parameters(recurse=False)
        if any(getattr(module, kind) for kind in _HOOKS) or any(
            p._backward_hooks for p in parameters
        ):
            raise NotStackable(f"the layer {name} has a hook")
        if "forward" in vars(module) and fx.Tracer().is_leaf_module(module, name):
            raise NotStackable(f"the layer {name} has had its forward replaced")
    before, counters = random_states(), _own_state(root)
    try:
        with _Touches(root) as touches:
            graph = _Tracer().trace(root)
    except Exception as error:
        raise NotStackable(f"forward cannot be traced ({str(error)[:120]})") from None
    if touches.first:
        raise NotStackable(f"forward reads or changes {touches.first} outside its layer")
    if random_states() != before:
        raise NotStackable("forward draws random numbers of its own")
    if _own_state(root) != counters:
        raise NotStackable("forward changes a buffer or an attribute of its module")
    return graph


def works_in_place(node: fx.Node, function: Any) -> bool:
    """Whether it overwrites its first argument. Methods such as `add_` are never stacked."""
    if node.op == "call_module":
        return bool(getattr(function, "inplace", False))
    return bool(node.meta.get("in_place") or node.kwargs.get("inplace"))


def name_of(function: Any) -> str:
    """Of a function that a TorchFunctionMode sees, or of the property that it reads."""
    is_property = getattr(function, "__name__", "") == "__get__"
    return getattr(function.__self__ if is_property else function, "__name__", "")


def _marking(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def in_place(proxy: fx.Proxy, other: Any) -> fx.Proxy:
        result = operation(proxy, other)
        result.node.meta["in_place"] = True
        return result

    return in_place


class _Proxy(fx.Proxy):
    """torch.fx records `x += y` as `x = x + y`, and forgets that x was overwritten."""

    __iadd__, __isub__ = _marking(operator.add), _marking(operator.sub)
    __imul__, __itruediv__ = _marking(operator.mul), _marking(operator.truediv)
    __ipow__ = _marking(operator.pow)


class _Touches(TorchFunctionMode):
    """Notices Python that uses a value which training changes. A trace would freeze its effect."""

    def __init__(self, root: nn.Sequential) -> None:
        super().__init__()
        self._names = {id(p): name for name, p in root[0].named_parameters() if p.requires_grad}
        for path, layer in root[0].named_modules():
            if isinstance(layer, BatchNorm):
                self._names |= {id(t): name for name, t in layer.named_buffers(path)}
        self.first: str | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if name_of(function) not in FACTS:
            for value in tree_leaves((args, kwargs)):
                self.first = self.first or self._names.get(id(value))
        return function(*args, **(kwargs or {}))


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def random_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch_state


def _own_state(root: nn.Module) -> list[Any]:
    numbers = [v for m in root.modules() for v in vars(m).values() if isinstance(v, int | float)]
    return [numbers, [(id(buffer), buffer._version) for buffer in root.buffers()]]
