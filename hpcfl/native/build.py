"""How the C is compiled: one library for each instruction set and precision.

`setup.py` reads this file before anything is installed, so it imports only the standard library.
"""

from dataclasses import dataclass
from pathlib import Path

SOURCES = sorted(Path(__file__).with_name("c").glob("*.c"))
PRECISIONS = (32, 64)
_COMMON = "-O3 -g0 -std=gnu11 -ffp-contract=fast -fno-math-errno -fvisibility=hidden -Wno-psabi"


@dataclass(frozen=True)
class InstructionSet:
    machines: tuple[str, ...]
    """As `platform.machine` names them."""
    vector_bits: int
    registers: int
    enabling: str
    """The compiler's flags for it."""

    def flags(self, precision: int) -> list[str]:
        sizes = {"REAL_BITS": precision, "VECTOR_BITS": self.vector_bits}
        defines = [f"-D{k}={v}" for k, v in (sizes | {"REGISTERS": self.registers}).items()]
        return [*_COMMON.split(), *self.enabling.split(), *defines]


INSTRUCTION_SETS = {
    "avx2": InstructionSet(("x86_64",), 256, 16, "-mavx2 -mfma -mtune=haswell"),
    "avx512": InstructionSet(
        ("x86_64",), 512, 32, "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mtune=haswell"
    ),
    "neon": InstructionSet(("aarch64", "arm64"), 128, 32, ""),
}


def library_name(instructions: str, precision: int) -> str:
    return f"_{instructions}_float{precision}"
