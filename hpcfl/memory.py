"""The host's memory: how much a rank may still take, and ways to take less."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

LARGE_MODEL = 1 << 27
"""From this many bytes up, a model is worth some time to save memory."""
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}
"""By controller, for versions 2 and 1: where the groups are, and the file with a group's limit."""


def free_bytes(ranks_on_node: int) -> int:
    """This rank's share, under the limits of the node, the job and the process."""
    node = _figures("/proc/meminfo").get("MemAvailable")
    shares = [(node or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) // ranks_on_node]
    used = _figures("/proc/self/status")
    shares += [limit // ranks_on_node - used.get("RssAnon", 0) for limit in _job_limits()]
    for kind, figure in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            shares.append(limit - used.get(figure, 0))
    return max(0, min(shares))


def keep_freed_blocks() -> None:
    """glibc hands large blocks back to the kernel, and every step would fault them in again."""
    if libc := _glibc():
        fast_bins, trim_threshold, most_mapped_blocks = 1, -1, -4
        libc.mallopt(fast_bins, 0)  # Their small blocks would keep large free ones from merging.
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(most_mapped_blocks, 0)


def unmap_large_blocks() -> None:
    """From now on, a block of 32 MiB or more goes back to the kernel when it is freed.

    glibc often cannot use a kept block for another of the same size, since torch aligns them.
    """
    if libc := _glibc():
        threshold, most_mapped_blocks = -3, -4
        libc.mallopt(threshold, 1 << 25)
        libc.mallopt(most_mapped_blocks, 1 << 16)


def give_back() -> None:
    """Hand the free blocks that glibc keeps back to the kernel."""
    if libc := _glibc():
        libc.malloc_trim(0)


class Trimmer:
    """A call gives free blocks back, each time that the process has grown by `slack` bytes."""

    def __init__(self, slack: int) -> None:
        self._slack, self._size = slack, _resident_bytes()

    def __call__(self) -> None:
        if _resident_bytes() > self._size + self._slack:
            give_back()
            self._size = _resident_bytes()


def sparse_zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zeros on the host that take memory only in the pages that are written to."""
    pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor. One of a single value may have any stride, which `view` keeps."""
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _resident_bytes() -> int:
    pages = _read(Path("/proc/self/statm")).split()
    return int(pages[1]) * mmap.PAGESIZE if pages else 0


def _job_limits() -> Iterator[int]:
    """SLURM's, which not every cluster enforces by a cgroup, and those of the cgroups."""
    per_node, per_core, cores = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_core * cores:
        yield megabytes << 20
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        for root, name in (_CGROUPS[c] for c in controllers.split(",") if c in _CGROUPS):
            for folder in (Path(group), *Path(group).parents):
                if (limit := _read(Path(f"{root}/{folder}/{name}")).strip()).isdigit():
                    yield int(limit)


def _figures(path: str) -> dict[str, int]:
    """In bytes, from lines such as `MemAvailable: 100 kB`."""
    lines = (line.split() for line in _read(Path(path)).splitlines() if line.endswith(" kB"))
    return {words[0].rstrip(":"): int(words[-2]) << 10 for words in lines}


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
