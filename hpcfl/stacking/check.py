"""Compare a module's stacked form with the module itself, before anything trains."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hpcfl.models.network import Network
from hpcfl.models.seeding import seeded
from hpcfl.parts.vector import copied
from hpcfl.stacking.call import Call, Runner
from hpcfl.stacking.operations import DROPOUTS, NotStackable
from hpcfl.stacking.plain import PlainRunner


def check_stacking(network: Network, stack: Callable[[Network], Runner]) -> None:
    """On two clients in float64: the outputs, the gradients and the buffers afterwards.

    Raises NotStackable if any differs, in training mode or in the mode that only measures.
    """
    try:
        network = copy.deepcopy(network)
    except Exception as error:
        raise NotStackable(f"the module cannot be copied ({str(error)[:120]})") from None
    network.module.double()
    network.dtype = torch.float64
    stacked, plain, weights = stack(network), PlainRunner(network, None), {}
    for name, value in network.module.named_parameters():
        if value.requires_grad:
            pair = copied(torch.stack([value, value * 1.1 + 1e-3]))
            value.data = pair[0]  # That frees the copy's own weights.
            weights[name] = pair.requires_grad_()
    # Only BatchNorm has other code for a batch without padding.
    for counts in [(4, 3), (3, 3)] if network.batch_norms() else [(4, 3)]:
        for training in (True, False):
            _compare(network, stacked, plain, weights, counts, training)


def _compare(
    network: Network,
    stacked: Runner,
    plain: Runner,
    weights: Mapping[str, Tensor],
    counts: tuple[int, int],
    training: bool,
) -> None:
    width = max(counts)
    x = network.example(2 * width).unflatten(0, (2, width))
    mask = torch.arange(width) < torch.tensor(counts)[:, None]
    slopes = torch.randn(2, width, *network.output_shape, dtype=torch.float64)
    slopes[~mask] = 0

    def results(
        runner: Runner, rows: slice, samples: int, mask: Tensor | None
    ) -> dict[str, Tensor]:
        leaves = {name: t.detach()[rows].requires_grad_() for name, t in weights.items()}
        buffers = {k: torch.stack([t, t])[rows] for k, t in network.module.named_buffers()}
        with _SameDropout():
            output = runner(x[rows, :samples], Call(leaves | buffers, mask, training, training))
        found = torch.autograd.grad(
            output, list(leaves.values()), slopes[rows, :samples], materialize_grads=True
        )
        gradients = {f"the gradient of {k}": g for k, g in zip(leaves, found, strict=True)}
        return {"the output": output.detach(), **gradients, **buffers}

    try:
        ours = results(stacked, slice(2), width, None if mask.all() else mask)
    except Exception as error:
        raise NotStackable(f"its stacked form fails ({str(error)[:120]})") from None
    for client, count in enumerate(counts):
        for what, theirs in results(plain, slice(client, client + 1), count, None).items():
            found = ours[what][client, :count] if what == "the output" else ours[what][client]
            if not _close(found, theirs[0]):
                mode = "training" if training else "eval"
                raise NotStackable(
                    f"its stacked form gives other results than the module ({what}, in {mode} mode)"
                )


def _close(ours: Tensor, theirs: Tensor) -> bool:
    if torch.equal(ours, theirs):  # A constant mask may hold infinities.
        return True
    return theirs.is_floating_point() and bool(
        torch.dist(ours, theirs) <= 1e-7 * (1 + theirs.norm())
    )


class _SameDropout(TorchFunctionMode):
    """The n-th dropout of a forward pass has one mask for all samples, stacked or not."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in DROPOUTS or not args:
            return function(*args, **kwargs)
        x, self._calls = args[0], self._calls + 1
        with seeded(self._calls):
            mask = function(x.new_ones(1, *x.shape[1:]), *args[1:], **kwargs)
        return x * mask  # Never in place: a module in which that would show is refused before.
