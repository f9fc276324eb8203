"""Compare a module's stacked form with the module itself, before anything trains."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hpcfl.memory import give_back
from hpcfl.models.network import Network
from hpcfl.models.seeding import seeded
from hpcfl.parts.vector import copied
from hpcfl.stacking.call import Call, Runner
from hpcfl.stacking.large_weights import LargeWeights, LargeWeightsPass, vary
from hpcfl.stacking.operations import DROPOUTS, NotStackable
from hpcfl.stacking.plain import PlainRunner

_TOLERANCE = 1e-7
_MARGIN = 10
"""Projected gradients decide only if their difference is this far from the tolerance.

A projection shrinks a difference so much once in ten million times, and never enlarges it so much.
"""


def check_stacking(network: Network, stack: Callable[[Network], Runner]) -> None:
    """On two clients in float64: the outputs, the gradients and the buffers afterwards.

    Raises NotStackable if any differs, in training mode or in the mode that only measures.
    """
    large = LargeWeights(network.module)
    try:
        network = copy.deepcopy(network, large.for_deepcopy())
    except Exception as error:
        raise NotStackable(f"the module cannot be copied ({str(error)[:120]})") from None
    network.module.double()
    network.dtype = torch.float64
    with LargeWeightsPass(large, range(1)).running():
        stacked = stack(network)
    plain, weights = PlainRunner(network, None), {}
    for name, value in network.module.named_parameters():
        if value.requires_grad and name not in large.own:
            pair = copied(torch.stack([value, vary(value.detach())]))
            value.data = pair[0]  # That frees the copy's own weights.
            weights[name] = pair.requires_grad_()
    # Only BatchNorm has other code for a batch without padding.
    for counts in [(4, 3), (3, 3)] if network.batch_norms() else [(4, 3)]:
        for training in (True, False):
            _compare(network, stacked, plain, weights, large, counts, training)
    if large.saves_memory:
        give_back()


def _compare(
    network: Network,
    stacked: Runner,
    plain: Runner,
    weights: Mapping[str, Tensor],
    large: LargeWeights,
    counts: tuple[int, int],
    training: bool,
) -> None:
    width = max(counts)
    x = network.example(2 * width).unflatten(0, (2, width))
    mask = torch.arange(width) < torch.tensor(counts)[:, None]
    slopes = torch.randn(2, width, *network.output_shape, dtype=torch.float64)
    slopes[~mask] = 0
    trained = [name for name, p in network.module.named_parameters() if p.requires_grad]

    def results(client: int | None, whole: list[str]) -> dict[str, Tensor]:
        """Of the plain module for one client, or else of the stack."""
        rows = slice(2) if client is None else slice(client, client + 1)
        samples = width if client is None else counts[client]
        leaves = {name: t.detach()[rows].requires_grad_() for name, t in weights.items()}
        buffers = {k: torch.stack([t, t])[rows] for k, t in network.module.named_buffers()}
        made = LargeWeightsPass(large, range(2)[rows], whole)
        call = Call(leaves | buffers, None, training, training)
        if client is None:
            call.tensors, call.stand_ins = made.beside(call.tensors), made.stand_ins()
            call.mask = None if mask.all() else mask
        with made.running(), _SameDropout():
            output = (stacked if client is None else plain)(x[rows, :samples], call)
        leaves |= made.leaves
        leaves = {name: leaves[name] for name in trained if name in leaves}
        # Given the slopes as an argument, torch takes a second to import sympy.
        total = (output * slopes[rows, :samples]).sum()
        found = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        gradients = {_gradient_of(k): g for k, g in zip(leaves, found, strict=True)}
        return {"the output": output.detach(), **gradients, **buffers}

    def doubts(whole: list[str]) -> Iterator[str]:
        """The large weights whose projected gradients are too near the tolerance to tell."""
        projected = {_gradient_of(name): name for name in large.own if name not in whole}
        try:
            ours = results(None, whole)
        except Exception as error:
            raise NotStackable(f"its stacked form fails ({str(error)[:120]})") from None
        for client, count in enumerate(counts):
            for what, theirs in results(client, whole).items():
                found = ours[what][client, :count] if what == "the output" else ours[what][client]
                margin = _MARGIN if what in projected else 1
                if _close(found, theirs[0], _TOLERANCE / margin):
                    continue
                if not _close(found, theirs[0], _TOLERANCE * margin):
                    mode = "training" if training else "eval"
                    raise NotStackable(
                        "its stacked form gives other results than the module "
                        f"({what}, in {mode} mode)"
                    )
                yield projected[what]

    for whole in large.in_groups(set(doubts([]))):
        list(doubts(whole))


def _gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def _close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    if torch.equal(ours, theirs):  # A constant mask may hold infinities.
        return True
    return theirs.is_floating_point() and bool(
        torch.dist(ours, theirs) <= tolerance * (1 + theirs.norm())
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
