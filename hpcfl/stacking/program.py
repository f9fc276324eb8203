"""Translate each operation of a traced module into its stacked form."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from hpcfl.models.network import Network
from hpcfl.stacking import operations
from hpcfl.stacking.call import Call
from hpcfl.stacking.fusion import Step, fuse
from hpcfl.stacking.layers import LAYERS, Layer, Linear
from hpcfl.stacking.operations import NotStackable
from hpcfl.stacking.tracing import trace, works_in_place

_BATCH_SIZES = (2, 3)
_SHAPE_QUERIES = ("size", "dim", getattr)
_ARITHMETIC = (operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv)


class Program:
    """The module's forward pass in one mode. Raises NotStackable if any operation is unknown."""

    def __init__(self, network: Network, set_mode: Callable[[], None], native: bool) -> None:
        if network.calling.names or network.inputs.ragged:
            raise NotStackable("forward takes several inputs, or texts of different lengths")
        self._network, self._native = network, native
        # Sequential's wrapper lets a bare layer be traced as a layer.
        self._root = nn.Sequential(network.module)
        self._names = {id(tensor): name for name, tensor in network.tensors().items()}
        set_mode()
        graph = trace(self._root)
        self._refuse_visible_writes(graph)
        self._pool_before_relu(graph)
        self._examples = [self._run_plain(graph, size) for size in _BATCH_SIZES]
        set_mode()
        self._batch_bound: set[fx.Node] = set()
        self._steps: list[Step] = []
        for node in graph.nodes:
            try:
                self._translate(node)
            except NotStackable as reason:
                raise NotStackable(f"{self._describe(node)} {reason}") from None
        tensors = [self._examples[0][step.node] for step in self._steps]
        self.activations = sum(tensor[0].numel() for tensor in tensors)
        """How many values one sample gives rise to."""
        self.stored = self.activations - fuse(self._steps, self._examples[0], self._kind, native)
        """How many of them are written to memory."""
        self._plan()
        del self._examples

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        values = {self._input: x}
        for step in self._steps:
            args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
            if step.is_head and call.features is not None:
                call.features.append(args[0])
            if isinstance(step.function, Layer):
                args = (call, *args)
            values[step.node] = step.function(*args, **kwargs)
            for node in step.last_uses:
                del values[node]
        output, finish = values[self._output], self._network.calling.finish
        return finish(output.flatten(0, 1)).unflatten(0, output.shape[:2])

    def _refuse_visible_writes(self, graph: fx.Graph) -> None:
        """Stacked operations never work in place, so nothing may read what one would overwrite.

        A comparison of values could miss that: a clamp may change nothing in the examples.
        """
        order = {node: number for number, node in enumerate(graph.nodes)}
        sharing: dict[fx.Node, list[fx.Node]] = {}  # The nodes so far with the same memory.
        for node in graph.nodes:
            kind, sources = self._kind(node), node.all_input_nodes
            writes = bool(sources) and works_in_place(node, self._function(node))
            aliases = (
                sharing[sources[0]] if writes or (sources and kind in operations.VIEWS) else []
            )
            later = (user for alias in aliases for user in alias.users if order[user] > order[node])
            reads = (user for user in later if self._kind(user) not in _SHAPE_QUERIES)
            if writes and self._is_tensor(sources[0]) and any(reads):
                raise NotStackable(
                    f"{self._describe(node)} overwrites a tensor that is used again afterwards"
                )
            aliases.append(node)
            sharing[node] = aliases

    def _is_tensor(self, node: fx.Node) -> bool:
        """As opposed to a size, or a number worked out from sizes."""
        if self._kind(node) in _ARITHMETIC:
            return any(map(self._is_tensor, node.all_input_nodes))
        return self._kind(node) not in _SHAPE_QUERIES

    def _pool_before_relu(self, graph: fx.Graph) -> None:
        """The two commute, in value and gradient, and this order leaves ReLU a smaller tensor."""
        for pool in list(graph.nodes):
            relu = pool.args[0] if pool.args else None
            if (
                self._kind(pool) in operations.MAX_POOL
                and isinstance(relu, fx.Node)
                and self._kind(relu) in operations.RELU
                and relu.args
                and len(relu.users) == 1
            ):
                pool.replace_all_uses_with(relu)
                pool.update_arg(0, relu.args[0])
                relu.update_arg(0, pool)
                pool.append(relu)

    @torch.no_grad()
    def _run_plain(self, graph: fx.Graph, samples: int) -> dict[fx.Node, Any]:
        """Every node's value for one batch size. In eval mode, so that no buffer changes."""
        self._root.eval()
        interpreter = fx.Interpreter(self._root, garbage_collect_values=False, graph=graph)
        try:
            interpreter.run(self._network.example(samples))
        except Exception as error:
            raise NotStackable(f"the traced forward fails ({str(error)[:120]})") from None
        return interpreter.env

    def _translate(self, node: fx.Node) -> None:
        value, kind = self._examples[0][node], self._kind(node)
        if node.op == "placeholder":
            self._input = node
        elif node.op == "output":
            self._output: Any = self._network.calling.member(node.args[0])
        elif node.op == "get_attr":
            raise NotStackable("is a tensor that forward uses outside a layer")
        elif not isinstance(value, Tensor):
            self._follow_size(node, kind)
        elif not self._has_row_per_sample(node):
            raise NotStackable("does not keep one row for each sample")
        elif kind in operations.RESHAPES or kind in operations.IDENTITIES:
            shape, source = value.shape[1:], node.all_input_nodes[0]
            self._steps.append(Step(node, lambda x: x.reshape(*x.shape[:2], *shape), [source], {}))
        else:
            self._steps.append(self._operation(node, kind))

    def _follow_size(self, node: fx.Node, kind: Any) -> None:
        """Sizes become constants, unless they depend on the batch: only a reshape may use those."""
        first, second = (example[node] for example in self._examples)
        sources = node.all_input_nodes
        if kind not in (*_SHAPE_QUERIES, *_ARITHMETIC) or not isinstance(first, int | torch.Size):
            raise NotStackable("is not on the list of stackable operations")
        derived = kind is not operator.getitem and any(s in self._batch_bound for s in sources)
        if first != second or derived:
            self._batch_bound.add(node)

    def _operation(self, node: fx.Node, kind: Any) -> Step:
        def fill(source: fx.Node) -> Any:
            if source in self._batch_bound:
                raise NotStackable("depends on the size of the batch")
            value = self._examples[0][source]
            return source if isinstance(value, Tensor) else value

        args, kwargs = fx.map_arg((node.args, node.kwargs), fill)
        inputs = [self._examples[0][source] for source in node.all_input_nodes]
        ranks = {value.ndim for value in inputs if isinstance(value, Tensor)}
        if len(ranks) != 1 or not (args and self._examples[0][node].is_floating_point()):
            raise NotStackable("mixes tensors with different numbers of axes, or has no input")
        ndim, function = ranks.pop(), self._function(node)
        if kind in LAYERS:
            if ndim < 2 or (kind is nn.Conv2d and ndim != 4):
                raise NotStackable("takes the batch for one sample")
            is_head = self._network.head_name is not None and function is self._network.head
            layer = LAYERS[kind](function, self._names, self._native)
            return Step(node, layer, args, kwargs, is_head)
        form = operations.stacked_form(kind, function, list(args), dict(kwargs), ndim, self._native)
        return Step(node, *form)

    def _plan(self) -> None:
        """Free each value after its last use, and find the weights that one layer alone uses."""
        seen = {self._output}
        layers = [step.function for step in self._steps if isinstance(step.function, Layer)]
        uses = Counter(name for layer in layers for name in layer.names.values())
        self.linear_rows = {
            layer.names["weight"]: self._examples[0][step.node].shape[1:-1].numel()
            for step in self._steps
            if isinstance(layer := step.function, Linear)
            and uses[layer.names["weight"]] == 1
            and layer.module.weight.requires_grad
        }
        for step in reversed(self._steps):
            sources: list[fx.Node] = []
            fx.map_arg((step.args, step.kwargs), sources.append)
            step.last_uses = tuple(set(sources) - seen)
            seen.update(sources)

    def _has_row_per_sample(self, node: fx.Node) -> bool:
        first, second = (example[node].shape for example in self._examples)
        return (*first[:1], *second[:1]) == _BATCH_SIZES and first[1:] == second[1:]

    def _function(self, node: fx.Node) -> Any:
        if node.op == "call_module":
            return self._root.get_submodule(str(node.target))
        return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target

    def _kind(self, node: fx.Node) -> Any:
        if node.op == "call_module":
            return type(self._function(node))
        return node.target if node.op.startswith("call") else None

    def _describe(self, node: fx.Node) -> str:
        name = str(getattr(node.target, "__name__", node.target)).removeprefix("0.")
        return f"{name} ({self._kind(node).__name__})" if node.op == "call_module" else name
