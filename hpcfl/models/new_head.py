"""A copy of a network with another head, for fine-tuning."""

import copy
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from hpcfl.models.calling import Calling
from hpcfl.models.heads import Head, Transposed, widths
from hpcfl.models.network import Network


def plain_head(like: Head, width: int) -> Head:
    """A layer of that kind with `width` outputs, newly drawn on the host."""
    if isinstance(like, nn.Linear):
        return nn.Linear(like.in_features, width)
    kind: Any = next(kind for kind in get_args(Head) if isinstance(like, kind))
    names = ["kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"]
    names += ["output_padding"] * isinstance(like, Transposed)
    return kind(like.in_channels, width, **{name: getattr(like, name) for name in names})


def continued_head(old: Head) -> Head:
    """A plain layer with the old one's values, tied to nothing."""
    head = plain_head(old, widths(old)[1])
    for hook in old._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):  # The older form works out its weight only in a call.
            with torch.no_grad():
                hook(old, ())
    head.weight = nn.Parameter(old.weight.detach().clone())
    head.bias = None if old.bias is None else nn.Parameter(old.bias.detach().clone())
    return head


def copy_of(network: Network, frozen: bool) -> Network:
    """It shares the memory of the weights that do not train. `frozen`: none of them does."""
    shared: dict[int, Any] = {
        id(p): nn.Parameter(p.detach(), requires_grad=False)
        for p in network.module.parameters()
        if frozen or not p.requires_grad
    }
    # What forward has left in an attribute, as the older weight norm does, cannot be deep-copied.
    for layer in network.module.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                shared[id(value)] = value.detach().clone()
    return copy.deepcopy(network, shared)


@torch.no_grad()
def put_head(network: Network, head: Head, outputs: int) -> None:
    """The old head takes the new one's parameters, and so keeps its own forward and its hooks.

    If it computes its weight, as under a weight norm, the whole layer is replaced.
    """
    old, (_, width) = network.head, widths(head)
    network.outputs = outputs
    network.calling = calling_with(network, head, outputs)
    if "weight" in old._parameters and "bias" in old._parameters:
        old.weight, old.bias = head.weight, head.bias
        setattr(old, "out_features" if isinstance(old, nn.Linear) else "out_channels", width)
    elif old is network.module:
        network.module = head
    else:
        for name, layer in list(network.module.named_modules(remove_duplicate=False)):
            if layer is old:
                network.module.set_submodule(name, head)


def calling_with(network: Network, head: Head, outputs: int) -> Calling:
    single = network.calling.single_logit and (widths(head)[1], outputs) == (1, 2)
    return replace(network.calling, single_logit=single)
