"""Find a last step that turns a model's logits into probabilities, or into their logarithms."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hpcfl.errors import attempt
from hpcfl.models.heads import possible_heads, recording

if TYPE_CHECKING:
    from hpcfl.models.network import Network

_ENDINGS = {
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "LogSigmoid": "log-sigmoid",
    "LogSoftmax": "log-softmax",
}
_KEEPS_THE_SIGN = re.compile(
    r"(Unsafe)?View|Reshape\w*|(S|Uns)queeze|Select|Slice|Index|Gather|Unbind|Split\w*|Permute|T"
    r"|Transpose|Expand|Alias|Clone|ToCopy|Cat|Stack|Upsample\w*|\w*Pool\w*|Mean|Sum|Max|Amax"
    r"|Clamp\w*|Add|Mul|Div"
)
"""Operations as autograd names them."""


def ending_of(network: Network, axis: int) -> str | None:
    """One of the values of `_ENDINGS`, if the model has such a step. The classes are on `axis`."""
    module, calling, samples = network.module, network.calling, network.examples(3)
    with torch.no_grad(), recording(possible_heads(module, None), network.outputs) as made:
        values = calling.output(module, samples)
    if not values.is_floating_point():
        return None
    if not (logarithms := bool((values <= 0).all())):
        if not ((values >= 0) & (values <= 1)).all():
            return None
        if any(_is_sigmoid(values, logits) for _, logits in made if logits is not None):
            return "sigmoid"
        if network.outputs > 1 and values.ndim > 1 and _sums_to_one(values, axis):
            return "softmax"
    ending = None
    # The step may follow a sum of layers, or come before an upsampling.
    with attempt(), torch.enable_grad():
        ending = _in_graph(calling.output(module, samples).grad_fn)
    return ending if ending and ending.startswith("log") == logarithms else None


def _is_sigmoid(values: Tensor, logits: Tensor) -> bool:
    return logits.numel() == values.numel() and torch.allclose(
        values.flatten(), logits.sigmoid().flatten().to(values)
    )


def _sums_to_one(values: Tensor, axis: int) -> bool:
    totals = values.sum(axis)
    return torch.allclose(totals, torch.ones_like(totals), 1e-4)


def _in_graph(last: Any) -> str | None:
    """The ending through which every way from the weights to this node of autograd leads."""
    endings, waiting, seen = set(), [last] if last else [], set[Any]()
    while waiting:
        node = waiting.pop()
        name = re.sub(r"Backward\d*$", "", node.name())
        if name in _ENDINGS:
            endings.add(_ENDINGS[name])
            continue
        before = [earlier for earlier, _ in node.next_functions]
        # A constant that is added may have either sign.
        if not _KEEPS_THE_SIGN.fullmatch(name) or (name == "Add" and None in before):
            return None
        waiting += set(before) - seen - {None}
        seen.update(before)
    return endings.pop() if len(endings) == 1 else None
