"""One recurrent layer in one direction, for a stack, by the formulas in torch's documentation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hpcfl.native.recurrent import Sweep
from hpcfl.stacking.kernels.products import affine

State = tuple[Tensor, ...]
"""The hidden state, and for an LSTM the cell: each [clients, samples, width]."""


def sweep(
    mode: str,
    inputs: Tensor,
    counted: Tensor | None,
    weights: tuple[Tensor, Tensor | None, Tensor | None],
    state: State,
    native: bool,
) -> tuple[Tensor, State]:
    """The hidden state at each position, and the last state.

    `inputs` are [clients, positions, samples, gates], and have been through their weight and bias.
    `weights` are the hidden state's weight and bias, and an LSTM's projection. Where `counted` is
    False, the state stays as it is.
    """
    weight, bias, projection = weights
    if native and mode in ("LSTM", "GRU") and projection is None and inputs.numel():
        outputs, *cell = _NativeSweep.apply(mode, counted, inputs, weight, bias, *state)
        return outputs, (outputs[:, -1], *cell)
    hidden = []
    for position, x in enumerate(inputs.unbind(1)):
        new = step(mode, x, affine(state[0], weight, bias), state)
        if projection is not None:
            new = affine(new[0], projection, None), new[1]
        if counted is not None:
            counts = counted[:, position, :, None]
            new = tuple(a.where(counts, b) for a, b in zip(new, state, strict=True))
        state = new
        hidden.append(state[0])
    return torch.stack(hidden, 1), state


def step(mode: str, x: Tensor, product: Tensor, state: State) -> State:
    if mode == "GRU":
        edge = 2 * state[0].shape[-1]
        reset, keep = (x[..., :edge] + product[..., :edge]).sigmoid().chunk(2, -1)
        return (x[..., edge:].addcmul(reset, product[..., edge:]).tanh().lerp(state[0], keep),)
    if mode != "LSTM":
        return ((x + product).tanh() if mode == "RNN_TANH" else (x + product).relu(),)
    admit, keep, new, show = (x + product).chunk(4, -1)
    cell = (keep.sigmoid() * state[1]).addcmul(admit.sigmoid(), new.tanh())
    return show.sigmoid() * cell.tanh(), cell


class _NativeSweep(Function):
    """Gives the hidden states, and an LSTM's last cell."""

    @staticmethod
    def forward(ctx: Any, mode: str, counted: Tensor | None, *tensors: Any) -> State:
        own: list[Any] = [t if t is None else t.detach() for t in tensors]
        inputs, weight, bias, hidden, *cell = own
        counted = None if counted is None else counted.expand(inputs.shape[:3])
        done = Sweep.run(inputs, counted, weight, bias, hidden, cell[0] if cell else None)
        ctx.mode, ctx.done = mode, done
        ctx.save_for_backward(*tensors)
        # Copies, since a module may overwrite them.
        last = () if done.cell is None else (done.cell[:, -1].clone(),)
        return done.hidden[:, 1:].clone(), *last

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            found = ctx.done.gradients(slopes[0], slopes[1] if len(slopes) > 1 else None)
            return None, None, *(g if need else None for g, need in zip(found, needs, strict=False))
        # A second derivative is to come, which only torch's operations have. The views keep each
        # gradient from following a tensor back to the others.
        own: list[Any] = [t if t is None else t.view_as(t) for t in tensors]
        inputs, weight, bias, *first = own
        counted, weights = ctx.done.counted, (weight, bias, None)
        outputs, last = sweep(ctx.mode, inputs, counted, weights, tuple(first), native=False)
        wanted = [tensor for tensor, need in zip(own, needs, strict=True) if need]
        each = iter(torch.autograd.grad((outputs, *last[1:]), wanted, slopes, create_graph=True))
        return None, None, *(next(each) if need else None for need in needs)
