"""Stack a module if that is safe, after checking the stacked form against the module itself."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from hpcfl.models.network import Network
from hpcfl.models.seeding import seeded
from hpcfl.parts.vector import copied
from hpcfl.stacking.call import Call, Runner
from hpcfl.stacking.operations import NotStackable
from hpcfl.stacking.plain import PlainRunner, set_mode
from hpcfl.stacking.program import Program


class StackedRunner:
    obstacle: str | None = None

    def __init__(self, network: Network) -> None:
        self._training = Program(network, lambda: set_mode(network, True))
        self._measuring = Program(network, lambda: set_mode(network, False))
        self.linear_rows: Mapping[str, int] = self._training.linear_rows
        self.activations = self._training.activations

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        return (self._training if call.training else self._measuring)(x, call)


def make_runner(network: Network) -> Runner:
    """The network must still be on the host."""
    with seeded(0):
        try:
            _compare(network)
            return StackedRunner(network)
        except NotStackable as reason:
            return PlainRunner(network, str(reason))


def _compare(network: Network) -> None:
    """A stack of two, one of them padded, must give the plain module's outputs and gradients."""
    try:
        network = copy.deepcopy(network)
    except Exception as error:
        raise NotStackable(f"the module cannot be copied ({str(error)[:120]})") from None
    network.module.double()
    network.dtype = torch.float64
    stacked, plain = StackedRunner(network), PlainRunner(network, None)
    buffers = dict(network.module.named_buffers())
    trainable = {name: p for name, p in network.module.named_parameters() if p.requires_grad}
    tensors = {name: torch.stack([value, value]) for name, value in buffers.items()}
    for name, value in trainable.items():
        pair = copied(torch.stack([value, value * 1.1 + 1e-3]))
        value.data = pair[0]  # That frees the copy's own weights.
        tensors[name] = pair.requires_grad_()
    x, counts = network.example(8).unflatten(0, (2, 4)), (4, 3)
    mask = torch.arange(4) < torch.tensor(counts)[:, None]
    slopes = torch.randn(2, 4, *network.output_shape, dtype=torch.float64)
    slopes[~mask] = 0

    def probe(runner: Runner, x: Tensor, call: Call, slopes: Tensor) -> list[Tensor]:
        output, leaves = runner(x, call), [call.tensors[name] for name in trainable]
        gradients = torch.autograd.grad(output, leaves, slopes, materialize_grads=True)
        return [output.detach(), *gradients]

    # Dropout draws differ between the two, so they are compared without it.
    try:
        output, *gradients = probe(stacked, x, Call(tensors, mask, False, False), slopes)
        with torch.no_grad():
            stacked(x, Call(tensors, mask, training=True, updates_buffers=False))
    except Exception as error:
        raise NotStackable(f"its stacked form fails ({str(error)[:120]})") from None
    for k, count in enumerate(counts):
        own = {n: t.detach()[k : k + 1].requires_grad_(t.requires_grad) for n, t in tensors.items()}
        real = slice(k, k + 1), slice(count)
        expected = probe(plain, x[real], Call(own, None, False, False), slopes[real])
        for ours, theirs in zip([output[real], *(g[k] for g in gradients)], expected, strict=True):
            if not torch.dist(ours, theirs) <= 1e-7 * (1 + theirs.norm()):
                raise NotStackable("its stacked form gives other results than the module")
        del expected
