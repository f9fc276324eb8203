"""Work out, by trying it, how a module is called and where its output and its head are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hpcfl.data.inputs import Inputs
from hpcfl.errors import HpcflError, InputError, attempt, is_out_of_memory, locate
from hpcfl.models.calling import Calling, Path
from hpcfl.models.examples import random_samples
from hpcfl.models.heads import (
    Made,
    find_head,
    leading_to,
    makers,
    possible_heads,
    reading,
    recording,
)
from hpcfl.models.members import choose_member, fit_of, spelled
from hpcfl.models.restoring import undisturbed

if TYPE_CHECKING:
    from hpcfl.models.network import Network


class WrongResult(ValueError):
    """A trial has found it so. Where in hpcfl that was would tell the user nothing."""


@contextmanager
def blaming_the_model(when: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except HpcflError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        advice = f"; {remedy}" if remedy else ""
        cause = str(error) if isinstance(error, WrongResult) else locate(error)
        raise InputError(f"model.name: the model fails {when}: {cause}{advice}") from error


@torch.no_grad()
def first_call(module: nn.Module, inputs: Inputs, dtype: torch.dtype) -> tuple[Inputs, Calling]:
    """The first way of calling the module that works.

    Unless the samples are texts, a parameter keeps its default if the module runs so.
    """
    built_in = next((p.dtype for p in module.parameters()), dtype)

    def call(inputs: Inputs, optional: bool) -> tuple[Inputs, Calling]:
        try:
            calling = Calling.of(module, inputs, optional)
        except InputError:
            with attempt():  # A decorator or a hook may supply what the signature asks for.
                return call_so(inputs, Calling())
            raise
        return call_so(inputs, calling)

    def call_so(inputs: Inputs, calling: Calling) -> tuple[Inputs, Calling]:
        samples = random_samples(inputs, calling.arrays, 2, dtype)
        calling.call(
            module, {k: v.to(built_in) if v.is_floating_point() else v for k, v in samples.items()}
        )
        return inputs, calling

    try:
        return call(inputs, optional=inputs.ragged)
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        with attempt():
            return call(replace(inputs, trims=not inputs.ragged), optional=True)
        if inputs.images or inputs.ragged or not _runs_with_tokens_switched(inputs, call):
            raise
        if inputs.tokens:
            raise InputError(
                "input.tokens: it gives the model whole numbers, and the model takes floats; "
                "remove it"
            ) from error
        raise InputError(
            "input.tokens: the model takes token numbers, and `x` reaches it as floats; "
            "set input.tokens = true"
        ) from error


def _runs_with_tokens_switched(inputs: Inputs, call: Any) -> bool:
    options = inputs.options.model_copy(update={"tokens": not inputs.tokens})
    with attempt():
        call(replace(inputs, options=options), optional=True)
        return True
    return False


@torch.no_grad()
def output_and_head(network: Network, head: str | None) -> tuple[Path, str | None]:
    """In eval mode. `head` is the name that the user gave."""
    module, samples = network.module, network.examples(2)
    layers = possible_heads(module, head)
    with recording(layers, network.outputs) as made, reading(layers, network.outputs) as read:
        result = network.calling.call(module, samples)
    calling = replace(network.calling, path=_path(network, result, made, read, head))
    if head is not None:
        return calling.path, head
    output = calling.member(result)
    ran, own = [name for name, _ in made], makers(output, made)
    if calling.path:  # The layers that ran last may have made another member.
        if own:
            return calling.path, own[-1]
        ran = leading_to(lambda: calling.output(module, samples), module, made)
    return calling.path, find_head(layers, ran, own, output, network.inputs.dense)


@torch.no_grad()
def output_in_training(network: Network) -> Path:
    """The path that serves both modes. Some models give further outputs only while they train."""
    module, path, found = network.module, network.calling.path, []
    # A module may reject such input. The trial on real samples reports real faults.
    with attempt(), undisturbed(module):
        network.train()
        layers = possible_heads(module, None)
        with recording(layers, network.outputs) as made, reading(layers, network.outputs) as read:
            found.append(network.calling.call(module, network.examples(2)))
    if not found or isinstance(result := found[0], Tensor):
        return path
    in_training = _path(network, result, made, read, network.head_name)
    if path and in_training != path:
        raise InputError(
            f"model.name: the output is forward's {spelled(path)} in eval mode and its "
            f"{spelled(in_training)} in training mode; return it in the same place, or in a dict "
            'under "logits"'
        )
    return in_training


def _path(
    network: Network, result: Any, made: Made, read: dict[str, list[Tensor]], head: str | None
) -> Path:
    def fits(tensor: Tensor) -> int:
        if head is not None and any(tensor is given for given in read.get(head, ())):
            return 0  # These are features, which happen to be as wide as the output.
        return fit_of(tensor, 2, network.inputs, network.outputs)

    def may_be_features(tensor: Tensor) -> bool:
        """Scaled or upsampled logits that a further layer reads look just the same."""
        is_read = any(tensor is given for inputs in read.values() for given in inputs)
        return head is None and is_read and not makers(tensor, made)

    def from_head(tensors: list[Tensor]) -> list[Tensor]:
        """Unless it is named, the last layer to run counts only if no other has that width."""
        layers = [(tensor, makers(tensor, made)) for tensor in tensors]
        if head is not None:
            by_no_layer = [tensor for tensor, names in layers if not names]  # Scaled, perhaps.
            return [tensor for tensor, names in layers if head in names] or by_no_layer
        own = [(tensor, names) for tensor, names in layers if names]
        last = [tensor for tensor, names in own if made[-1][0] in names]
        # Another member may be an earlier layer's logits, scaled.
        rivals = [t for _, t in made if t is not None and (network.outputs < 3 or fits(t))]
        return last if len(own) == 1 and len(rivals) < 2 else tensors

    return (
        ()
        if isinstance(result, Tensor)
        else choose_member(result, fits, from_head, may_be_features)
    )
