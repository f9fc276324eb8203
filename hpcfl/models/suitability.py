"""Whether a task can use a model's output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hpcfl.errors import InputError
from hpcfl.models.endings import ending_of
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
    if not (last := ending_of(network, -1 if tokens else 1)):
        return []
    if network.calling.single_logit or labels == "sets":
        raise InputError(
            f"model.name: the model ends with a {last}, and the task takes logits, so every "
            f"answer would be {'no' if last.startswith('log') else 'yes'}; remove the {last}"
        )
    if last.startswith("log"):  # These are as good as logits.
        return []
    return [
        f"the model ends with a {last}, and the task takes its probabilities for logits, "
        f"which slows training and spoils the loss; remove the {last}"
    ]
