"""The head, which is the layer that makes a model's output: finding it, and how it acts."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpcfl.errors import InputError, attempt
from hpcfl.models.restoring import undisturbed
from hpcfl.models.seeding import seeded
from hpcfl.options import suggest

Transposed = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
Head = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | Transposed
Made = list[tuple[str, Tensor | None]]
"""The layers in the order in which they ran, each with its output if that was kept."""


def possible_heads(module: nn.Module, named: str | None) -> dict[str, Head]:
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, Head)}
    if named is not None and named not in layers:
        raise InputError(
            f"model.head: {named!r} is no Linear layer or convolution; {suggest(named, layers)}"
        )
    return layers


def widths(head: Head) -> tuple[int, int]:
    """Of its input and of its output."""
    if isinstance(head, nn.Linear):
        return head.in_features, head.out_features
    return head.in_channels, head.out_channels


@contextmanager
def recording(layers: dict[str, Head], outputs: int) -> Iterator[Made]:
    """It keeps the output of the last layer, and of those that are as wide as the model's."""
    made: Made = []

    def hook(name: str) -> Callable[..., None]:
        def record(_: Head, __: Any, output: Any) -> None:
            if made and widths(layers[made[-1][0]])[1] not in (1, outputs):
                made[-1] = made[-1][0], None
            # A copy, since the output may change in place.
            made.append((name, output.clone() if isinstance(output, Tensor) else None))

        return record

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(hook(name)))
        yield made


@contextmanager
def reading(layers: dict[str, Head], width: int) -> Iterator[dict[str, list[Tensor]]]:
    """It keeps the inputs of the layers that take so many values."""
    read = {name: list[Tensor]() for name, layer in layers.items() if widths(layer)[0] == width}

    def hook(inputs: list[Tensor]) -> Callable[..., None]:
        return lambda _, given: inputs.extend(given[:1])

    with ExitStack() as hooks:
        for name, inputs in read.items():
            hooks.enter_context(layers[name].register_forward_pre_hook(hook(inputs)))
        yield read


def leading_to(
    output: Callable[[], Tensor], module: nn.Module, made: Made, device: torch.device | None = None
) -> list[str]:
    """The layers in the order in which they ran, up to the last on which the output depends."""

    def spoil(_: nn.Module, __: Any, result: Tensor) -> Tensor:
        return torch.full_like(result, torch.nan)

    def reaches(name: str) -> bool:
        with (
            attempt(),
            undisturbed(module, device),
            module.get_submodule(name).register_forward_hook(spoil),
        ):
            return not torch.equal(output(), usual)
        return True

    ran = [name for name, _ in made]
    with undisturbed(module, device):
        usual = output().clone()
    while ran and not reaches(ran[-1]):
        ran.pop()
    return ran


def makers(output: Tensor, made: Made) -> list[str]:
    """The layers that made this output, perhaps but for its shape or a log-softmax."""

    def is_made_from(logits: Tensor) -> bool:
        if logits.numel() != output.numel():
            return False
        logits = logits.reshape(output.shape).to(output.dtype)
        forms = [logits.log_softmax(axis) for axis in {1, logits.ndim - 1} if logits.ndim > 1]
        return any(torch.allclose(output, form) for form in (logits, *forms))

    return [name for name, logits in made if logits is not None and is_made_from(logits)]


def find_head(
    layers: dict[str, Head], ran: list[str], own: list[str], output: Tensor, dense: bool
) -> str | None:
    """The Linear layer that runs last, whichever was defined last. `own` have made the output.

    A convolution counts where there is an output for each pixel. There the layer that made the
    output comes first.
    """
    linears = [name for name in (*layers, *ran) if isinstance(layers[name], nn.Linear)]
    if own and (dense or (output.ndim > 2 and not linears)):
        return own[-1]
    candidates = ran if dense and ran else linears
    return candidates[-1] if candidates else None


def acts_plainly(head: nn.Linear, module: nn.Module, features: tuple[int, ...]) -> bool:
    """Whether `F.linear` with its weight and bias can take its place, on features of this shape."""
    # A forward pre-hook does no harm: the features are what it returns.
    hooked = head._forward_hooks or head._backward_hooks or head._backward_pre_hooks
    if getattr(head.forward, "__func__", None) is nn.Linear.forward and not hooked:
        return True
    modes = {layer: layer.training for layer in head.modules()}
    try:
        # It fails, for example, on features that only the head's own forward can make fit.
        with attempt(), seeded(0, head.weight.device), torch.enable_grad():
            trials = itertools.product((True, False), (1e-3, 1.0, 1e3))
            return all(_acts_plainly(head, module, features, *trial) for trial in trials)
        return False
    finally:
        for layer, training in modes.items():
            layer.training = training


def _acts_plainly(
    head: nn.Linear, module: nn.Module, features: tuple[int, ...], training: bool, scale: float
) -> bool:
    """At random weights: the same output and gradients, and no use of random numbers."""
    device = head.train(training).weight.device
    given = (head.weight.new_empty(features), head.weight, head.bias)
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
    inputs = [x, *weights, *(p for p in module.parameters() if p.requires_grad)]
    slopes = scale * torch.randn_like(plain)
    ours, theirs = (
        (y, *torch.autograd.grad(y, inputs, slopes, materialize_grads=True)) for y in (own, plain)
    )
    return all(torch.dist(a, b) <= 1e-5 * b.norm() for a, b in zip(ours, theirs, strict=True))


def _next_draws(device: torch.device) -> tuple[float, ...]:
    on_host, on_device = torch.rand(()), torch.rand((), device=device)
    return float(on_host), float(on_device), random.random(), np.random.random()
