"""Run a stack in several groups, and put their results together again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from hpcfl.stacking.call import Call

Run = Callable[[Tensor, Call], Tensor]
Rows = Sequence[int] | np.ndarray


def by_length(lengths: np.ndarray, overhead: float) -> list[np.ndarray]:
    """Rows of similar lengths. A further group must save more than `overhead` positions."""

    def split(rows: np.ndarray) -> list[np.ndarray]:
        savings = np.arange(1, len(rows) + 1) * (lengths[rows[-1]] - lengths[rows])
        if savings[last := savings.argmax()] <= overhead:
            return [rows]
        return split(rows[: last + 1]) + split(rows[last + 1 :])

    return split(np.argsort(lengths, kind="stable"))


def in_groups(
    run: Run,
    x: Tensor,
    call: Call,
    groups: Sequence[Rows],
    statistics: set[str],
    of_samples: bool = False,
) -> Tensor:
    """Each group lists clients. `statistics` names the buffers that `run` may change.

    Or if `of_samples`, it lists places in [clients * samples], and each sample runs as a client
    of its own. Padding samples, which it need not list, get their client's first one's results.
    """
    (clients, width), sizes = x.shape[:2], [len(group) for group in groups]
    order = torch.from_numpy(np.concatenate(groups)).to(x.device)
    owners, places = order // width if of_samples else order, order.argsort()
    if of_samples:
        places = order.new_full((clients * width,), -1)
        places[order] = torch.arange(len(order), device=x.device)
        places = places.where(places >= 0, places[::width].repeat_interleave(width))

    def pieces(array: Tensor) -> Sequence[Tensor]:
        return (array.flatten(0, 1)[:, None] if of_samples else array)[order].split(sizes)

    def shares_of(tensor: Tensor, may_change: bool) -> Sequence[Tensor]:
        if tensor.requires_grad and not of_samples:
            return _Dealt.apply(tensor, order.split(sizes))
        return _rows(tensor, owners, may_change).split(sizes)

    shares = {name: shares_of(t, name in statistics) for name, t in call.tensors.items()}
    arrays = {name: pieces(array) for name, array in call.arrays.items()}
    masks = None if call.mask is None or of_samples else pieces(call.mask)
    results = []
    for number, own_x in enumerate(pieces(x)):
        own = replace(
            call,
            tensors={name: share[number] for name, share in shares.items()},
            mask=masks[number] if masks else None,
            features=None if call.features is None else [],
            arrays={name: share[number] for name, share in arrays.items()},
        )
        results.append([run(own_x, own), *(own.features or ())])
    for name in statistics if call.updates_buffers else ():
        call.tensors[name].data[order] = torch.cat(tuple(shares[name]))
    joined = (_joined(parts).index_select(0, places) for parts in zip(*results, strict=True))
    output, *features = (
        t[:, 0].unflatten(0, (clients, width)) if of_samples else t for t in joined
    )
    if call.features is not None:
        call.features.extend(features)
    return output


class _Dealt(Function):
    """Each row must be in exactly one group. torch's own gradient would take three passes."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.groups, ctx.shape = groups, tensor.shape
        return tuple(tensor.index_select(0, rows) for rows in groups)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        gradient = slopes[0].new_empty(ctx.shape)
        for rows, slope in zip(ctx.groups, slopes, strict=True):
            gradient.index_copy_(0, rows, slope)
        return gradient, None


def _rows(tensor: Tensor, rows: Tensor, may_change: bool) -> Tensor:
    if tensor.requires_grad or may_change or tensor.stride(0):
        return tensor.index_select(0, rows)
    return tensor[:1].expand(len(rows), *tensor.shape[1:])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Where they have a result for each position, zeros fill those of the shorter texts up."""
    sides = np.max([part.shape[1:] for part in parts], 0)
    lacking = [(sides - part.shape[1:])[::-1].tolist() for part in parts]
    return torch.cat(
        [
            F.pad(part, [n for after in lacks for n in (0, after)]) if any(lacks) else part
            for part, lacks in zip(parts, lacking, strict=True)
        ]
    )
