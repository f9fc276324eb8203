"""A rank's device, threads and precision, and how many clients it trains at once."""

import contextlib
import math
import os
import platform
import socket
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hpcfl.engine.gpu_settings import gpu_settings
from hpcfl.engine.gpu_support import gpu_obstacle, was_given_a_gpu, why_no_gpu
from hpcfl.engine.options import EngineOptions
from hpcfl.engine.threads import choose_threads, runs_at_once
from hpcfl.errors import InputError, attempt
from hpcfl.memory import give_back, keep_freed_blocks
from hpcfl.mpi.world import World

_OR_THE_CPU = 'Or set engine.device = "cpu"'
_ranks_on_gpu: dict[torch.device, int] = {}
"""While a run occupies a GPU: how many of its ranks do."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    low_precision: torch.dtype | None = None
    graphs: bool = False
    native: bool = False
    """Whether the kernels in C take the place of torch's, where there is one."""

    def describe(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"


def resolve(options: EngineOptions, world: World) -> EngineOptions:
    """Settle the device and the threads. Rank 0 does this for all."""
    changes: dict[str, object] = {}
    if options.device == "auto":
        changes["device"] = _choose_device(world.local_rank)
    if options.threads == "auto":
        changes["threads"] = choose_threads(world.local_size)
    return options.model_copy(update=changes)


def device_warnings(options: EngineOptions, automatic: bool, world: World) -> list[str]:
    """Of settled options. `automatic`: the user left the device at `auto`."""
    on_a_gpu_only = {
        "tf32": options.tf32,
        "cuda_graphs": options.cuda_graphs,
        'mpi_buffers = "device"': options.mpi_buffers == "device",
    }
    if options.device == "cuda":
        idle = options.tf32 and options.precision == "float64"
        return ["engine.tf32 has no effect with precision = 'float64'"] * idle
    found = [f"engine.{name} has no effect on a CPU" for name, on in on_a_gpu_only.items() if on]
    if automatic and (was_given_a_gpu() or torch.cuda.device_count()):
        begun = "it began there; for the GPU, start again in another folder"
        cause = _obstacle(world.local_rank) or begun
        found.insert(0, f"this run takes the CPU and no GPU, because {cause}")
    return found


def pick_device(kind: str, local_rank: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.device_count():
        raise InputError(
            f'engine.device: "cuda" is asked for, but this rank sees no GPU: {why_no_gpu()}. '
            + _OR_THE_CPU
        )
    return torch.device("cuda", local_rank % torch.cuda.device_count())


@contextlib.contextmanager
def occupy(options: EngineOptions, world: World) -> Iterator[Hardware]:
    """Set this process up for a run, and give the caller's settings back afterwards."""
    device = pick_device(options.device, world.local_rank)
    dtype = torch.float64 if options.precision == "float64" else torch.float32
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(int(options.threads))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        undo.enter_context(torch.enable_grad())
        give_back()  # What an earlier run in this process kept would count against a limit.
        keep_freed_blocks()
        if device.type == "cuda":
            _occupy_gpu(device, options, world, undo)
        low_precision = torch.bfloat16 if options.precision == "bfloat16" else None
        graphs = options.cuda_graphs and device.type == "cuda"
        yield Hardware(device, dtype, low_precision, graphs, options.kernels == "native")


def gpu_memory(device: torch.device) -> int:
    """The bytes that this rank may plan with: its share among the ranks and runs on the GPU.

    It is a share of the whole, since the free memory differs from run to run, and a stack's size
    changes the bits. Only if other programs leave under half of that share is it halved to suit.
    """
    free, total = torch.cuda.mem_get_info(device)
    within_reach = free + torch.cuda.memory_reserved(device)  # The driver counts our cache as used.
    share = total // (ranks_on_gpu(device) * runs_at_once())
    while share > 2 * within_reach:
        share //= 2
    return share


def ranks_on_gpu(device: torch.device) -> int:
    """Of the run that occupies it."""
    return _ranks_on_gpu.get(device, 1)


def gpu_identity(device: torch.device) -> str:
    """Equal for ranks that share a GPU. The index is not: SLURM can show each its own as 0."""
    name = f"{os.environ.get('CUDA_VISIBLE_DEVICES')} {device.index}"
    with attempt():
        name = str(torch.cuda.get_device_properties(device).uuid)
    return f"{os.environ.get('SLURMD_NODENAME', socket.gethostname())} {name}"


def choose_stack_size(
    values: int, cohort: int, ranks: int, equal: bool, hardware: Hardware, frozen: int = 0
) -> int:
    """`values`: how many numbers a client's weights and one batch's activations come to.

    `frozen` counts the weights that a stack reads once for all its clients.
    Unless the clients have `equal` work, each rank needs several stacks for the loads to balance.
    """
    if hardware.device.type == "cuda":
        # Gradients, optimiser state and second derivatives take several times as much again.
        budget = gpu_memory(hardware.device) // 16
    else:
        # Beyond about this, a larger stack is no faster.
        budget = 96 << 20 if hardware.native else 48 << 20
        budget += min(4 * frozen * hardware.dtype.itemsize, 1 << 30)
    most = max(1, min(budget // (values * hardware.dtype.itemsize), 256))
    # Beside the native kernels, Python's time for each step of a further stack counts for more.
    fewest = 1 if equal or ranks == 1 else 2 if hardware.native else 4
    stacks = ranks * max(math.ceil(cohort / (most * ranks)), fewest)
    return math.ceil(cohort / stacks)


def _choose_device(local_rank: int) -> str:
    """`device_warnings` speaks up where this takes the CPU although there is a GPU."""
    if not torch.cuda.device_count():
        return "cpu"
    obstacle = _obstacle(local_rank)
    if obstacle and was_given_a_gpu():
        raise InputError(f"engine.device: this job was given a GPU, but {obstacle}. {_OR_THE_CPU}")
    return "cpu" if obstacle else "cuda"


def _obstacle(local_rank: int) -> str | None:
    if not torch.cuda.device_count():
        return why_no_gpu()
    return gpu_obstacle(pick_device("cuda", local_rank))


def _occupy_gpu(
    device: torch.device, options: EngineOptions, world: World, undo: contextlib.ExitStack
) -> None:
    if obstacle := gpu_obstacle(device):
        raise InputError(f"engine.device: {obstacle}. {_OR_THE_CPU}")
    undo.enter_context(torch.cuda.device(device))
    undo.enter_context(gpu_settings(options.tf32))
    if world.size > 1:
        own = gpu_identity(device)
        _ranks_on_gpu[device] = world.gather(own).count(own)
        undo.callback(_ranks_on_gpu.pop, device)
        if options.mpi_buffers == "device":
            undo.enter_context(world.with_device_buffers())
