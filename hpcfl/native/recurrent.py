"""One LSTM or GRU layer in one direction, and its gradients. recurrent.c gives the shapes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hpcfl.native import matrices
from hpcfl.native.library import Job, address, checked, client_rows, fields


class _Sweep(Job):
    _fields_ = fields(
        "clients positions samples width count_of_gates *weight weight_client *bias *inputs "
        "*counted *hidden *cell *gates *d_outputs *d_inputs *d_products *d_hidden *d_cell"
    )


@dataclass(frozen=True)
class Sweep:
    """What the forward pass leaves. The states have the starting one first."""

    weight: Tensor
    counted: Tensor | None
    hidden: Tensor
    cell: Tensor | None
    gates: Tensor

    @classmethod
    def run(
        cls,
        inputs: Tensor,
        counted: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        hidden: Tensor,
        cell: Tensor | None,
    ) -> "Sweep":
        """It is an LSTM if it has a `cell`. `inputs` have been through their weight and bias."""
        steps, state, dtype = inputs.shape[:3], tuple(hidden.shape), inputs.dtype
        (clients, positions, samples), width = steps, state[2]
        columns, state = (3 if cell is None else 4) * width, (clients, samples, width)
        shapes = (inputs, (*steps, columns)), (weight, (clients, columns, width))
        inputs, weight, bias = checked(dtype, *shapes, (bias, (clients, columns)))
        (counted,) = checked(torch.bool, (counted, steps))

        def states(first: Tensor) -> Tensor:
            every = inputs.new_empty(clients, 1 + positions, samples, width)
            every[:, 0] = checked(dtype, (first, state))[0]
            return every

        cells, gates = None if cell is None else states(cell), inputs.new_empty(*steps, 4 * width)
        counted = None if counted is None else counted.contiguous()
        sweep = cls(client_rows(weight), counted, states(hidden), cells, gates)
        inputs, bias = inputs.contiguous(), None if bias is None else bias.contiguous()
        sweep._run("sweep_forwards", inputs=inputs, bias=bias)
        return sweep

    def gradients(self, d_outputs: Tensor, d_cell: Tensor | None) -> tuple[Tensor | None, ...]:
        """At the inputs, the weight, the bias and the starting states. `d_cell` is at the last."""
        outputs, state = self.hidden[:, 1:], self.hidden[:, 0]
        d_outputs, d_cell = checked(state.dtype, (d_outputs, outputs.shape), (d_cell, state.shape))
        d_inputs = d_products = state.new_empty(*outputs.shape[:3], self.weight.shape[1])
        if self.cell is None:
            d_products = torch.empty_like(d_inputs)
        else:
            d_cell = d_cell.clone(memory_format=torch.contiguous_format)
        d_hidden = state.new_zeros(state.shape)
        slopes = {"d_inputs": d_inputs, "d_products": d_products, "d_hidden": d_hidden}
        self._run("sweep_backwards", d_outputs=d_outputs.contiguous(), d_cell=d_cell, **slopes)
        rows = d_products.flatten(1, 2)
        d_weight = matrices.product(rows.mT, self.hidden[:, :-1].flatten(1, 2))
        return d_inputs, d_weight, rows.sum(1), d_hidden, d_cell

    def _run(self, kernel: str, **further: Tensor | None) -> None:
        sizes = *self.gates.shape[:3], self.hidden.shape[3], 3 if self.cell is None else 4
        places = {name: address(tensor) for name, tensor in (vars(self) | further).items()}
        job = _Sweep(0, *sizes, weight_client=self.weight.stride(0), **places)
        job.run(kernel, self.gates.dtype)
