"""Stack a module if that is safe, after checking the stacked form against the module itself."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hpcfl.errors import is_out_of_memory
from hpcfl.models.network import Network
from hpcfl.models.seeding import seeded
from hpcfl.stacking.call import Call, Runner
from hpcfl.stacking.check import check_mapped, check_traced, try_mapped
from hpcfl.stacking.operations import NotStackable
from hpcfl.stacking.plain import PlainRunner, set_mode
from hpcfl.stacking.program import Program
from hpcfl.stacking.refusals import (
    refuse_drifting_frozen_parameters,
    refuse_reading_weights_backwards,
)
from hpcfl.stacking.vmap.runner import VmapRunner

WAYS = ("traced", "vmap")
"""The ways to stack a module, the quicker one first."""


class StackedRunner:
    name = "traced"
    obstacle: str | None = None

    def __init__(self, network: Network, native: bool = False) -> None:
        self._training = Program(network, lambda: set_mode(network, True), native)
        self._measuring = Program(network, lambda: set_mode(network, False), native)
        self.linear_rows: Mapping[str, int] = self._training.linear_rows
        self.activations, self.stored = self._training.activations, self._training.stored

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        return (self._training if call.training else self._measuring)(x, call)


def make_runner(
    network: Network,
    native: bool = False,
    ways: Sequence[str] = WAYS,
    batch_size: int = 32,
    low_precision: torch.dtype | None = None,
) -> Runner:
    """The first of the `ways` that suits, or else the loop. The network must be on the host."""
    with seeded(0):
        refuse_drifting_frozen_parameters(network)
    runner = _first_that_suits(network, native, ways, batch_size, low_precision)
    if runner.name != "traced":  # Tracing admits only torch's own backward passes.
        refuse_reading_weights_backwards(network)
    return runner


def _first_that_suits(
    network: Network,
    native: bool,
    ways: Sequence[str],
    batch_size: int,
    low_precision: torch.dtype | None,
) -> Runner:
    obstacle = None
    for way in ways:
        with seeded(0):
            try:
                if way == "vmap":
                    findings = check_mapped(network, native, batch_size)
                    try_mapped(network, native, low_precision)
                    return VmapRunner(network, native, findings)
                check_traced(network, lambda copy: StackedRunner(copy, native))
                return StackedRunner(network, native)
            except NotStackable as reason:
                # The runner decides the bits, so free memory must not decide the runner.
                if is_out_of_memory(reason):
                    raise MemoryError from reason
                obstacle = str(reason)
    return PlainRunner(network, obstacle)
