"""A matrix product for each client, for the small ones that Linear layers come to."""

import torch
from torch import Tensor

from hpcfl.native.library import Job, address, checked, fields

_MOST_ROWS = 128


class _Matrices(Job):
    _fields_ = fields(
        "clients rows columns depth *a a_client a_row a_depth *b b_client b_depth b_column "
        "*out out_client out_row *bias bias_client alpha. beta. "
        "*a_rows *out_rows *a_depths *b_depths"
    )


def pays(rows: int, weights: torch.Size) -> bool:
    """For a Linear layer with weights of [clients, out, in], and so many rows for each client.

    With many rows torch's library earns back its copies, and a small product is not worth the call.
    """
    return 0 < rows <= _MOST_ROWS and weights.numel() >= 1 << 16


def pays_for_weights(rows: int, weights: torch.Size) -> bool:
    """For its weight gradient. torch's library is quicker while a client's fits in the cache."""
    return 0 < rows <= _MOST_ROWS and weights[1:].numel() >= 1 << 18


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """[clients, rows, depth] times [clients, depth, columns], plus [clients, columns]."""
    return add_product(a.new_empty(*a.shape[:2], b.shape[2]), a, b, bias, beta=0)


def add_product(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, alpha: float = 1, beta: float = 1
) -> Tensor:
    """As `out.baddbmm_`, which autograd does not see. The rows of `out` must be contiguous."""
    (clients, rows, columns), depth = out.shape, a.shape[2]
    shapes = (a, (clients, rows, depth)), (b, (clients, depth, columns)), (bias, (clients, columns))
    a, b, bias = checked(out.dtype, *shapes)
    if not depth or (columns > 1 and out.stride(2) != 1):
        raise ValueError("the product needs some depth, and contiguous rows to write to")
    if 1 not in b.stride()[1:]:
        b = b.contiguous()
    bias = bias if bias is None or bias.stride(1) == 1 else bias.contiguous()
    steps = (address(a), *a.stride(), address(b), *b.stride(), address(out), *out.stride()[:2])
    biases = (address(bias), 0 if bias is None else bias.stride(0))
    if out.numel():
        job = _Matrices(0, clients, rows, columns, depth, *steps, *biases, alpha, beta)
        job.run("multiply_matrices", out.dtype)
    return out
