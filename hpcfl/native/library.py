"""Find the compiled kernels that suit this processor, and call them."""

import ctypes
import functools
import importlib.util
import platform
from typing import Any

import torch

from hpcfl.native.build import INSTRUCTION_SETS, PRECISIONS, library_name

DTYPES = {torch.float32: 32, torch.float64: 64}


@functools.cache
def instruction_set() -> str | None:
    """The widest that this processor has and that was built. None if there is none."""
    built = (name for name in _supported() if all(_path(name, bits) for bits in PRECISIONS))
    return next(built, None)


def obstacle() -> str | None:
    """Why this process cannot use the kernels, or None if it can."""
    if not _supported():
        return "they need AVX2, AVX-512 or NEON; use a processor that has one of those"
    again = "install hpcfl again (pip install --force-reinstall --no-deps --no-cache-dir)"
    if instruction_set() is None:
        return f"they were not built, or their C has changed; put gcc or clang on PATH and {again}"
    try:
        for precision in PRECISIONS:
            load(precision)
    except OSError as error:
        return f"they cannot be loaded ({error}); {again} on this kind of machine"
    return None


@functools.cache
def load(precision: int) -> ctypes.CDLL:
    if (instructions := instruction_set()) is None:
        raise OSError("the native kernels were not built for this processor")
    return ctypes.CDLL(_path(instructions, precision))


class Job(ctypes.Structure):
    """The arguments of a kernel, as the C declares them. The first is always `threads`."""

    def run(self, kernel: str, dtype: torch.dtype) -> None:
        self.threads = torch.get_num_threads()
        if getattr(load(DTYPES[dtype]), kernel)(ctypes.byref(self)):
            raise MemoryError(f"no memory is left for the kernel {kernel}")


def fields(names: str) -> list[tuple[str, type]]:
    """For a `Job`. `*name` is a pointer, `name.` a double, and a bare name a long."""

    def kind(name: str) -> type:
        if name.startswith("*"):
            return ctypes.c_void_p
        return ctypes.c_double if name.endswith(".") else ctypes.c_long

    return [(name.strip("*."), kind(name)) for name in ("threads", *names.split())]


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def checked(dtype: torch.dtype, *shapes: tuple[torch.Tensor | None, tuple[int, ...]]) -> list[Any]:
    """The tensors, with their values in memory. The C trusts the sizes that it is given."""
    for tensor, shape in shapes:
        if tensor is not None and not (
            tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu
        ):
            raise ValueError(
                f"expected {dtype} {tuple(shape)} on the CPU, but got {tensor.dtype} "
                f"{tuple(tensor.shape)} on {tensor.device}"
            )
    return [t if t is None or is_in_memory(t) else t.clone() for t, _ in shapes]


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Autograd may only mark a tensor as zero, or as negated."""
    return not (tensor._is_zerotensor() or tensor.is_neg())


def client_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Each client's part contiguous. One that all clients share is not copied for each."""
    if tensor.is_contiguous() or tensor.stride(0):
        return tensor.contiguous()
    return tensor[:1].contiguous().expand_as(tensor)


def _supported() -> list[str]:
    """torch has asked the processor already, and obeys ATEN_CPU_CAPABILITY."""
    if platform.machine() in INSTRUCTION_SETS["neon"].machines:
        return ["neon"]
    sets = {"AVX2": ["avx2"], "AVX512": ["avx512", "avx2"]}
    return sets.get(torch.backends.cpu.get_cpu_capability(), [])


def _path(instructions: str, precision: int) -> str | None:
    found = importlib.util.find_spec(f"hpcfl.native.{library_name(instructions, precision)}")
    return found.origin if found else None
