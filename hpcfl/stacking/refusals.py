"""What no runner can train rightly, since the clients of a rank share one module."""

import numpy as np
import torch
from torch import Tensor

from hpcfl.errors import InputError, attempt
from hpcfl.models.network import Network
from hpcfl.models.restoring import restoring_attributes, undisturbed
from hpcfl.stacking.call import Call
from hpcfl.stacking.plain import PlainRunner


def refuse_drifting_frozen_parameters(network: Network) -> None:
    """All of a rank's clients share the frozen parameters, so a change would pass between them.

    One that only the first pass makes, whatever its input, does no harm: a clamp, for example.
    """
    module = network.module
    frozen = [name for name, p in module.named_parameters() if not p.requires_grad]
    if not frozen:
        return
    tensors = {name: t[None] for name, t in module.named_buffers()}
    tensors |= {k: p[None] * 1.1 + 1e-3 for k, p in module.named_parameters() if p.requires_grad}

    def checksums_after(samples: int, scale: float) -> dict[str, np.ndarray]:
        arrays = {name: array[None] for name, array in network.examples(samples).items()}
        x = arrays["x"]
        x = x * scale if x.is_floating_point() else x
        with attempt():  # A module may reject such input. Training reports real faults.
            PlainRunner(network, None)(x, Call(tensors, updates_buffers=False, arrays=arrays))
        return {name: _checksums(module.get_parameter(name)) for name in frozen}

    with restoring_attributes(module):
        first, larger = checksums_after(4, 1.0), checksums_after(5, 1e3)
    # Afresh, so that whatever the module sets up from its first batch is set up again.
    with restoring_attributes(module):
        smaller = checksums_after(3, 1e-3)
    for name, (_, norm) in first.items():
        if not np.allclose([larger[name], smaller[name]], first[name], rtol=1e-6, atol=1e-6 * norm):
            raise InputError(
                f"model.name: forward changes {name}, which is frozen and so shared by all "
                "clients; make it a buffer, which each client has its own copy of"
            )


def refuse_reading_weights_backwards(network: Network) -> None:
    """A client's weights are in the module only while forward runs. Afterwards its own are."""
    module = network.module

    def spoilt_gradients(poison: bool) -> int:
        with undisturbed(module), attempt():  # The trial before round 1 reports real faults.
            own = {name: p for name, p in module.named_parameters() if p.requires_grad}
            weights = {name: p.detach()[None].requires_grad_() for name, p in own.items()}
            tensors = weights | {name: t[None] for name, t in module.named_buffers()}
            arrays = {name: array[None] for name, array in network.examples(2).items()}
            output = PlainRunner(network, None)(arrays["x"], Call(tensors, arrays=arrays))
            for weight in own.values() if poison else ():
                weight.data = weight.new_full((), torch.nan).expand_as(weight)
            found = torch.autograd.grad(output.sum(), list(weights.values()), allow_unused=True)
            return sum(bool(g.sum().isnan()) for g in found if g is not None)
        return 0

    if (spoilt := spoilt_gradients(True)) and spoilt > spoilt_gradients(False):
        raise InputError(
            "model.name: the backward pass reads trainable weights from the module, where it would "
            "not find the client's; pass them to the autograd.Function or the hook as tensors"
        )


def _checksums(tensor: Tensor) -> np.ndarray:
    """The sum and the norm of the finite values. In pieces, since it may be gigabytes."""
    pieces = torch.atleast_1d(tensor.detach()).chunk(1 + tensor.numel() // 2**20)
    finite = (piece.double().nan_to_num(0, 0, 0) for piece in pieces)
    sums, norms = np.transpose([(float(piece.sum()), float(piece.norm())) for piece in finite])
    return np.array([sums.sum(), np.linalg.norm(norms)])
