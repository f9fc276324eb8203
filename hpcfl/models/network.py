"""A user's module together with what hpcfl must know about it: its head, features and outputs."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from hpcfl.data.inputs import LENGTH, Inputs
from hpcfl.errors import InputError, attempt, is_out_of_memory, locate
from hpcfl.keys import key
from hpcfl.models.calling import Calling
from hpcfl.models.seeding import seeded
from hpcfl.options import suggest


class Network:
    """Builds the module under the run's seed and tries it on a few samples."""

    def __init__(
        self,
        build: Callable[[tuple[int, ...], int], nn.Module],
        inputs: Inputs,
        outputs: int,
        head: str | None,
        seed: int,
        dtype: torch.dtype,
    ) -> None:
        self.inputs, self.outputs, self.dtype = inputs, outputs, dtype
        self.warnings: list[str] = []
        try:
            with seeded(key(seed, "model")):
                module = build(inputs.sample_shape, outputs)
                if not isinstance(module, nn.Module):
                    raise InputError(f"model.name: must return a torch.nn.Module, got {module!r}")
                self.module = module.cpu().eval()
                # Lazy layers take their shapes here. Initial weights are drawn in the precision
                # that the module was built in, so they are the same under every engine.precision.
                built_in = next((p.dtype for p in module.parameters()), dtype)
                self.calling = Calling.of(module, inputs)
                with torch.no_grad():
                    first = self.examples(2)
                    first = {
                        k: v.to(built_in) if v.is_floating_point() else v for k, v in first.items()
                    }
                    if isinstance(result := self.calling.call(module, first), Mapping):
                        self.calling = replace(self.calling, path=("logits",))
                    del result
                module.to(dtype)
                self.head_name = _find_head(module, head, functools.partial(self, self.examples(2)))
                self._probe()
        except InputError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"model.name: the model fails on input of shape {inputs.shape}: {locate(error)}"
            ) from error

    def __call__(self, samples: Mapping[str, Tensor]) -> Tensor:
        """The output as a task sees it. This runs under vmap too."""
        return self.calling.finish(self.calling.member(self.calling.call(self.module, samples)))

    def suit(self, task: Any) -> None:
        """Refuse a model whose output the task cannot use."""
        if task.categorical and self.output_shape != (self.outputs,):
            raise InputError(
                f"model.name: the model gives outputs of shape {self.output_shape} for a sample, "
                f"and the data has {self.outputs} classes; size its last layer by the `classes` "
                "argument"
            )

    def train(self) -> None:
        """Put the module in training mode."""
        self.module.train()

    @property
    def head(self) -> nn.Linear:
        if self.head_name is None:
            raise InputError("model.head: this needs a head, and the model has no Linear layer")
        return self.module.get_submodule(self.head_name)  # type: ignore[return-value]

    @functools.cached_property
    def head_is_plain(self) -> bool:
        """Whether `F.linear` with the head's weight and bias can take the head's place."""
        head = self.head
        if not all(self.name_of(t) for t in (head.weight, head.bias) if t is not None):
            return False
        # A forward pre-hook does no harm: the features are what it returns.
        hooked = head._forward_hooks or head._backward_hooks or head._backward_pre_hooks
        if getattr(head.forward, "__func__", None) is nn.Linear.forward and not hooked:
            return True
        modes = {layer: layer.training for layer in head.modules()}
        try:
            # It fails, for example, on features that only the head's own forward can make fit.
            with attempt(), seeded(0, head.weight.device), torch.enable_grad():
                trials = itertools.product((True, False), (1e-3, 1.0, 1e3))
                return all(self._head_acts_plainly(*trial) for trial in trials)
            return False
        finally:
            for layer, training in modes.items():
                layer.training = training

    def tensors(self) -> dict[str, Tensor]:
        """Every parameter and buffer. One that is tied to another appears once."""
        return dict(itertools.chain(self.module.named_parameters(), self.module.named_buffers()))

    def name_of(self, tensor: Tensor) -> str | None:
        """None unless it is a parameter or a buffer, as a weight under a weight norm is not."""
        return next((name for name, own in self.tensors().items() if own is tensor), None)

    def names_in(self, *layers: nn.Module) -> tuple[str, ...]:
        """The names of the parameters and buffers of some layers."""
        own = {id(t) for layer in layers for t in (*layer.parameters(), *layer.buffers())}
        return tuple(name for name, tensor in self.tensors().items() if id(tensor) in own)

    def batch_norms(self) -> list[BatchNorm]:
        return [layer for layer in self.module.modules() if isinstance(layer, BatchNorm)]

    @torch.no_grad()
    def load(self, values: Mapping[str, Tensor]) -> None:
        """Copy into the module those values that it has a tensor for."""
        for name, tensor in self.tensors().items():
            if name in values:
                tensor.copy_(values[name])

    def export(self) -> dict[str, Tensor]:
        """A copy of the module's state on the host, ready for safetensors."""
        return {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in self.module.state_dict().items()
        }

    def example(self, samples: int) -> Tensor:
        """Random `x` on the host."""
        return self.examples(samples)["x"]

    def examples(self, samples: int) -> dict[str, Tensor]:
        """Random arrays on the host: those that the model takes, and for text the lengths.

        Texts are short, if the model takes such. The first is the longest, and the others differ.
        """
        inputs, shape = self.inputs, (samples, *self.inputs.shape)
        if inputs.padding is not None:
            width = min(shape[1], 12) if inputs.trims else shape[1]
            lengths = width - torch.arange(samples) % max(1, width // 2)
            x = torch.randint((inputs.vocabulary or 3) - 1, (samples, width))
            x += x >= inputs.padding
            x[torch.arange(width) >= lengths[:, None]] = inputs.padding
            arrays = {"x": x, LENGTH: lengths}
        elif inputs.tokens:
            arrays = {"x": torch.randint(2, shape)}
        else:
            arrays = {"x": torch.randn(shape, dtype=self.dtype)}
        for name in (name for name in self.calling.arrays if name not in arrays):
            sides, kind = inputs.arrays[name]
            is_real = kind.startswith("float")
            shape = (samples, *sides)
            arrays[name] = (
                torch.randn(shape, dtype=self.dtype) if is_real else torch.randint(2, shape)
            )
        return arrays

    @contextmanager
    def watching_head(self) -> Iterator[list[Tensor]]:
        """Yields a list that gets the head's input at each call."""
        seen: list[Tensor] = []
        hook = self.head.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        try:
            yield seen
        finally:
            hook.remove()

    def features(self, samples: Mapping[str, Tensor]) -> Tensor:
        with self.watching_head() as seen:
            self(samples)
        return seen[-1]

    @torch.no_grad()
    def _probe(self) -> None:
        x = self.examples(3)
        output: Any = self(x)
        if not isinstance(output, Tensor) or output.shape[:1] != (3,):
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"model.name: forward must return one tensor with a row for each sample; "
                f"for 3 samples it gave {got}"
            )
        self.output_shape = tuple(output.shape[1:])
        self.ends_with_head = False
        if self.head_name is not None:
            with self.watching_head() as seen:
                self(x)
            self._features_shape = seen[-1].shape if seen else (3, self.head.in_features)
            if len(seen) == 1 and seen[0].ndim == 2:
                logits = self.head(seen[0])
                self.ends_with_head = logits.shape == output.shape and any(
                    torch.allclose(output, form) for form in (logits, logits.log_softmax(1))
                )

    def _head_acts_plainly(self, training: bool, scale: float) -> bool:
        """At random weights: the same output and gradients, and no use of random numbers."""
        head, device = self.head.train(training), self.head.weight.device
        given = (head.weight.new_empty(self._features_shape), head.weight, head.bias)
        x, *weights = (scale * torch.randn_like(t).requires_grad_() for t in given if t is not None)
        tensors = {name: buffer.clone() for name, buffer in head.named_buffers()}
        tensors.update(zip(("weight", "bias"), weights, strict=False))
        with seeded(0, device):
            undisturbed = _next_draws(device)
        with seeded(0, device):
            own = torch.func.functional_call(head, tensors, x.clone()).to(x)
            if _next_draws(device) != undisturbed:
                return False
        plain = F.linear(x, *weights)
        # The gradients of the other parameters, such as a temperature, must be zero.
        inputs = [x, *weights, *(p for p in self.module.parameters() if p.requires_grad)]
        slopes = scale * torch.randn_like(plain)
        ours, theirs = (
            (y, *torch.autograd.grad(y, inputs, slopes, materialize_grads=True))
            for y in (own, plain)
        )
        return all(torch.dist(a, b) <= 1e-5 * b.norm() for a, b in zip(ours, theirs, strict=True))


def _next_draws(device: torch.device) -> tuple[float, ...]:
    on_host, on_device = torch.rand(()), torch.rand((), device=device)
    return float(on_host), float(on_device), random.random(), np.random.random()


@torch.no_grad()
def _find_head(module: nn.Module, name: str | None, run: Callable[[], Any]) -> str | None:
    """Unless it is named, the Linear layer that runs last, whichever was defined last."""
    linears = {
        layer: path for path, layer in module.named_modules() if isinstance(layer, nn.Linear)
    }
    if name is not None:
        if name not in linears.values():
            raise InputError(
                f"model.head: {name!r} is no Linear layer; {suggest(name, linears.values())}"
            )
        return name
    order = list(linears.values())
    with ExitStack() as hooks:
        for layer, path in linears.items():
            hooks.enter_context(
                layer.register_forward_hook(lambda *_, path=path: order.append(path))
            )
        run()
    return order[-1] if order else None


def row_major(tensor: Tensor) -> Tensor:
    """As users' modules expect it, since they may call `view`.

    `contiguous` is not enough: with one channel, a tensor can still pass for channels-last.
    """
    return tensor.contiguous().view(-1).view(tensor.shape)
