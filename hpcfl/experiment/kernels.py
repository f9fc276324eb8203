"""Settle `engine.kernels` among the ranks, and say what was chosen and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hpcfl.config.older import KERNELS, with_engine
from hpcfl.config.overrides import Settings, apply
from hpcfl.config.request import Request
from hpcfl.engine.options import EngineOptions
from hpcfl.errors import InputError
from hpcfl.mpi.world import World
from hpcfl.native import library

_REFUSAL = f"{KERNELS}: the native kernels cannot be used"
_OTHERWISE = "For a new run on the native ones, which are faster, set engine.kernels=native"


@dataclass(frozen=True)
class Kernels:
    name: str
    """`native` or `torch`."""
    lines: list[str]
    """For the log."""
    warnings: list[str]


@dataclass(frozen=True)
class _Rank:
    capability: str
    """The instruction set of torch's kernels."""
    obstacle: str | None = None
    instructions: str = ""
    """That of the native ones."""
    has_threads: bool = True


def settled_by_parent(parent: Mapping[str, Any], saved: Mapping[str, Any]) -> Settings:
    """What `auto` stands for in a run that only fine-tunes. `saved` is its own config, if any.

    It follows its parent, but may be on a machine that cannot have the native kernels.
    """
    kernels = with_engine(saved or parent)["engine"]["kernels"]
    return apply(dict(parent), [(KERNELS, kernels if saved or kernels == "torch" else "auto")])


def refuse_conflict(engine: EngineOptions) -> None:
    """Raise what follows from the options alone, on any machine."""
    if engine.kernels == "native" and (conflict := _conflict(engine)):
        raise InputError(f"{_REFUSAL}: {conflict}. Or set {KERNELS}=torch")


def settle_kernels(engine: EngineOptions, request: Request, resumes: bool, world: World) -> Kernels:
    """Every rank calls this, once the device is settled."""
    refuse_conflict(engine)
    if engine.device == "cuda":
        return Kernels("torch", ["kernels: torch"], [])
    wanted = engine.kernels != "torch" and not _conflict(engine)
    ranks = world.gather(_examine(wanted))
    obstacle = _obstacle(ranks) if wanted else _conflict(engine)
    if obstacle and engine.kernels == "native":
        anew = f"{request.out} began on them and needs them; or start again in another folder, and"
        raise InputError(f"{_REFUSAL}: {obstacle}. {anew if resumes else 'Or'} set {KERNELS}=torch")
    sets = [rank.capability for rank in ranks]
    if obstacle:
        name, lines = "torch", [f"kernels: torch. The native ones cannot be used: {obstacle}"]
    elif not wanted:
        name, lines = "torch", [f"kernels: torch, {_why_torch(request, resumes)}. {_OTHERWISE}"]
    else:
        ours = ", ".join(dict.fromkeys(rank.instructions for rank in ranks))
        name, lines = "native", [f"kernels: native ({ours})"]
        sets = [f"{rank.capability} with kernels for {rank.instructions}" for rank in ranks]
        if int(engine.threads) > 1 and not all(rank.has_threads for rank in ranks):
            lines.append(
                f"the native kernels use one thread, not {engine.threads}, because they were built "
                "without OpenMP; start a rank for each core, or on Linux install again with gcc"
            )
    return Kernels(name, lines, _mixture(sets))


def _conflict(engine: EngineOptions) -> str | None:
    if engine.device == "cuda":
        return "they are for the CPU, and the device is a GPU; set engine.device=cpu"
    if engine.precision == "bfloat16":
        return "they have no bfloat16; set engine.precision=float32"
    return None


def _examine(native: bool) -> _Rank:
    capability = torch.backends.cpu.get_cpu_capability()
    obstacle = library.obstacle() if native else None
    if obstacle or not native:
        return _Rank(capability, obstacle)
    has_threads = bool(library.load(32).has_threads())
    return _Rank(capability, None, str(library.instruction_set()), has_threads)


def _obstacle(ranks: list[_Rank]) -> str | None:
    for number, rank in enumerate(ranks):
        if rank.obstacle:
            everywhere = all(other.obstacle == rank.obstacle for other in ranks)
            return rank.obstacle if everywhere else f"on rank {number}, {rank.obstacle}"
    return None


def _why_torch(request: Request, resumes: bool) -> str:
    if resumes:
        return "which this run began with"
    if request.settings.get("engine", {}).get("kernels") == "torch":
        return "as the config says"
    if request.pretrained:
        return "as in its pretraining"
    return "which repeat the bits of a config that hpcfl 0.1.0 saved"


def _mixture(sets: list[str]) -> list[str]:
    other = next((rank for rank, own in enumerate(sets) if own != sets[0]), None)
    if other is None:
        return []
    return [
        f"the ranks have different instruction sets ({sets[0]} on rank 0, {sets[other]} on rank "
        f"{other}), so the low bits depend on which rank trains a client; for a run that repeats "
        "bit for bit, use nodes of one kind"
    ]
