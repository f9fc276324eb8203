"""Stack a module if that is safe, after checking the stacked form against the module itself."""

import copy

import torch
from torch import Tensor

from hpcfl.engine.stacking.call import Call, Runner
from hpcfl.engine.stacking.operations import NotStackable
from hpcfl.engine.stacking.plain import PlainRunner, set_mode
from hpcfl.engine.stacking.program import Program
from hpcfl.models.network import Network
from hpcfl.models.seeding import seeded


class StackedRunner:
    obstacle: str | None = None

    def __init__(self, network: Network) -> None:
        self._training = Program(network, lambda: set_mode(network, True))
        self._measuring = Program(network, lambda: set_mode(network, False))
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
    tensors = {name: torch.stack([value, value]) for name, value in buffers.items()}
    trainable = {name: p for name, p in network.module.named_parameters() if p.requires_grad}
    for name, value in trainable.items():
        tensors[name] = torch.stack([value, value * 1.1 + 1e-3]).detach().requires_grad_()
    leaves = [tensors[name] for name in trainable]
    x, counts = network.example(8).unflatten(0, (2, 4)), (4, 3)
    mask = torch.arange(4) < torch.tensor(counts)[:, None]

    def probe(outputs: list[Tensor]) -> list[Tensor]:
        output = torch.cat(outputs)
        slopes = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view_as(output)
        return [output, *torch.autograd.grad(output, leaves, slopes, materialize_grads=True)]

    # Dropout draws differ between the two, so they are compared without it.
    try:
        output = stacked(x, Call(tensors, mask, training=False, updates_buffers=False))
        got = probe([output[mask]])
        with torch.no_grad():
            stacked(x, Call(tensors, mask, updates_buffers=False))
    except Exception as error:
        raise NotStackable(f"its stacked form fails ({str(error)[:120]})") from None
    outputs = []
    for k, count in enumerate(counts):
        own = {name: value[k : k + 1] for name, value in tensors.items()}
        call = Call(own, training=False, updates_buffers=False)
        outputs.append(plain(x[k : k + 1, :count], call)[0])
    for ours, theirs in zip(got, probe(outputs), strict=True):
        if not torch.dist(ours, theirs) <= 1e-7 * (1 + theirs.norm()):
            raise NotStackable("its stacked form gives other results than the module")
