"""Stored pixels to inputs, dropout, an optimiser's step and a fixed-point sum, each in one pass."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hpcfl.native.library import DTYPES, Job, address, checked, fields, is_in_memory


class _Pixels(Job):
    _fields_ = fields("planes channels pixels *stored *mean *std *out")


class _Dropout(Job):
    _fields_ = fields("count seed *out keep.")


class _Step(Job):
    _fields_ = fields(
        "count *weights *gradient *first *second rate. weight_decay. beta1. beta2. epsilon."
    )


class _FixedPoint(Job):
    _fields_ = fields("count *term *word *lower_word scale. lower_scale.")


def convert_pixels(
    stored: Tensor, dtype: torch.dtype, mean_and_std: Sequence[Tensor] = ()
) -> Tensor:
    """`(stored / 255 - mean) / std` of uint8 [samples, channels, height, width], to the bit."""
    stored, out = stored.contiguous(), torch.empty(stored.shape, dtype=dtype)
    samples, channels, height, width = stored.shape
    moments = [t.to(dtype).flatten().expand(channels).contiguous() for t in mean_and_std]
    job = _Pixels(
        0, samples * channels, channels, height * width, address(stored), out=address(out)
    )
    if moments:
        job.mean, job.std = map(address, moments)
    job.run("convert_pixels", dtype)
    return out


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """As `F.dropout`, but never in place. One draw of torch's seeds the whole mask."""
    watched = torch.overrides.has_torch_function((x,))  # As the start-up check does.
    if watched or not (training and 0 < p < 1) or x.dtype not in DTYPES:
        return F.dropout(x, p, training)
    mask, seed = torch.empty(x.shape, dtype=x.dtype), int(torch.randint(1 << 62, ()))
    _Dropout(0, mask.numel(), seed, address(mask), 1 - p).run("draw_dropout", x.dtype)
    return x * mask


def lie_alike(first: Tensor, *others: Tensor) -> bool:
    """Whether each fills a block of memory without gaps, all in the same order."""
    order = sorted(range(first.ndim), key=first.stride, reverse=True)
    return all(
        (t.shape, t.dtype, t.layout) == (first.shape, first.dtype, torch.strided)
        and is_in_memory(t)
        and t.permute(order).is_contiguous()
        for t in (first, *others)
    )


def take_step(
    weights: Tensor,
    gradient: Tensor,
    moments: Sequence[Tensor],
    rate: float,
    weight_decay: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Adam with two moments, and otherwise SGD, whose momentum is the first beta.

    All the tensors must `lie_alike`.
    """
    job = _Step(0, weights.numel(), *map(address, (weights, gradient, *moments)))
    job.rate, job.weight_decay, job.epsilon = rate, weight_decay, epsilon
    job.beta1, job.beta2 = betas
    job.run("take_step", weights.dtype)
    torch.autograd.graph.increment_version(weights)


def add_fixed_point(
    words: Sequence[Tensor], term: Tensor, scale: float, lower_scale: float
) -> None:
    """Add `scale * term`, rounded, to the first int64 word, and what is left to any second one."""
    term = checked(term.dtype, (term, term.shape))[0].contiguous()
    if not all(w.is_contiguous() and (w.shape, w.dtype) == (term.shape, torch.long) for w in words):
        raise ValueError("the words must be contiguous int64 tensors of the term's shape")
    job = _FixedPoint(0, term.numel(), *map(address, (term, *words)))
    job.scale, job.lower_scale = scale, lower_scale
    job.run("add_fixed_point", term.dtype)
