"""Whether a task can use a model's output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hpcfl.errors import InputError
from hpcfl.models.heads import possible_heads, recording
from hpcfl.models.positions import looks_ahead
from hpcfl.newer import member

if TYPE_CHECKING:
    from hpcfl.models.network import Network


def predicts_tokens(network: Network, task: Any) -> bool:
    return bool(
        member(task, "dense") and member(task, "labels") == "none" and network.inputs.tokens
    )


def gives_single_logit(network: Network, task: Any) -> bool:
    """Whether there are two classes, and the model has one output for them."""
    shape = network.output_shape
    if network.outputs != 2:
        return False
    if task.categorical:
        return shape in ((), (1,))
    return member(task, "labels") == "masks" and len(shape) > 1 and shape[0] == 1


def expected_shape(
    network: Network, task: Any, samples: Mapping[str, Tensor]
) -> tuple[int, ...] | None:
    """Of the output for one of these samples. None if only the task knows."""
    labels = member(task, "labels")
    if task.categorical or labels == "sets":
        return (network.outputs,)
    if labels == "masks":
        return (network.outputs, *samples["x"].shape[2:])
    if predicts_tokens(network, task):
        return (samples["x"].shape[1], network.outputs)
    return None


def check_shape(network: Network, task: Any) -> None:
    shape, expected = network.output_shape, expected_shape(network, task, network.examples(1))
    if expected in (None, shape):
        return
    remedy = "size its last layer by the `classes` argument"
    if member(task, "labels") == "masks":
        need = f"the task needs (classes, height, width), which is {expected}"
        remedy += ", and keep the size of the image"
    elif predicts_tokens(network, task):
        need = f"the task needs (positions, vocabulary), which is {expected}"
        remedy += ", and give an output at every position"
    else:
        need = f"the data has {network.outputs} classes"
        remedy += ", and pool over the positions" * (len(shape) > 1 and network.inputs.tokens)
    raise InputError(
        f"model.name: the model gives outputs of shape {shape} for a sample, and {need}; {remedy}"
    )


def check_values(network: Network, task: Any) -> list[str]:
    """Refuse outputs that would make every score meaningless, and return warnings for others."""
    tokens, labels = predicts_tokens(network, task), member(task, "labels")
    if not (task.categorical or tokens or labels in ("sets", "masks")):
        return []
    if tokens and looks_ahead(network):
        raise InputError(
            "model.name: the output at a position depends on later tokens, so the model can read "
            "the token that it should predict; use a causal mask, a one-way recurrent layer or "
            "padding on the left only"
        )
    if not type(task).loss.__module__.startswith("hpcfl."):
        return []  # A user's loss may well take probabilities.
    calling, samples = network.calling, network.examples(3)
    with recording(possible_heads(network.module, None), network.outputs) as made:
        output = calling.member(calling.call(network.module, samples))
    if not (output.is_floating_point() and ((output >= 0) & (output <= 1)).all()):
        return []
    squashed = any(
        logits.numel() == output.numel()
        and torch.allclose(output.flatten(), logits.sigmoid().flatten().to(output))
        for _, logits in made
        if logits is not None
    )
    binary = calling.single_logit or labels == "sets"
    if squashed and binary:
        raise InputError(
            "model.name: the model ends with a sigmoid, and the task takes logits, so every "
            "answer would be yes; remove the sigmoid"
        )
    totals = output.sum(-1 if tokens or output.ndim < 2 else 1)
    sums_to_one = network.outputs > 1 and torch.allclose(totals, torch.ones_like(totals), 1e-4)
    if sums_to_one and labels == "sets":
        raise InputError(
            "model.name: the model ends with a softmax, and the task takes a logit for each "
            "label, so every answer would be yes; remove the softmax"
        )
    if not (squashed or sums_to_one):
        return []
    last = "sigmoid" if squashed else "softmax"
    return [
        f"the model ends with a {last}, and the task takes its probabilities for logits, "
        f"which slows training and spoils the loss; remove the {last}"
    ]
