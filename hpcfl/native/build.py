"""How the C is compiled: one library for each instruction set and precision.

`setup.py` reads this file before anything is installed, so it imports only the standard library.
"""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SOURCES = sorted(Path(__file__).with_name("c").glob("*.c"))
HEADERS = sorted(Path(__file__).with_name("c").glob("*.h"))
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
    "avx2": InstructionSet(("x86_64",), 256, 16, "-mavx2 -mfma -mbmi -mtune=haswell"),
    "avx512": InstructionSet(
        ("x86_64",),
        512,
        32,
        "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mbmi -mtune=haswell",
    ),
    "neon": InstructionSet(("aarch64", "arm64"), 128, 32, ""),
}


def library_name(instructions: str, precision: int) -> str:
    """Below `hpcfl.native`. A library is no module, so it lies in `c`, where none is looked for.

    The name has a hash of the C: a library from older C would misread the arguments it is given.
    """
    return f"c._{instructions}_float{precision}_{_digest()}"


def compile_library(instructions: str, precision: int, path: Path) -> str | None:
    """Returns what went wrong, or None once the library is at `path`.

    One command makes it, so no object file is left for another build to use. It takes neither
    Python's flags nor CFLAGS: -march=native would tie it to this node, and -ffast-math would lose
    NaN, and flush tiny numbers to zero in the whole process.
    """
    instruction_set = INSTRUCTION_SETS[instructions]
    # These undo what a site's compiler may do unasked.
    flags = ["-fno-fast-math", *["-march=x86-64"] * ("x86_64" in instruction_set.machines)]
    flags += [*instruction_set.flags(precision), "-fPIC", "-shared", "-o", str(path)]
    # With threads if the compiler has OpenMP. On macOS, a second OpenMP would abort torch.
    attempts = [["-fopenmp"], []] if sys.platform == "linux" else [[]]
    fault = "there is no gcc, clang or cc on PATH"
    for compiler in _compilers():
        for threads in attempts:
            command = [*compiler, *flags, *threads, *map(str, SOURCES), "-lm"]
            try:
                subprocess.run(command, capture_output=True, errors="replace", check=True)
            except subprocess.CalledProcessError as error:
                fault = f"{shlex.join(command)} failed:\n{error.stderr}"
            except OSError as error:
                fault = str(error)
            else:
                return None
    path.unlink(missing_ok=True)
    return fault


def _compilers() -> list[list[str]]:
    """Not the one that Python was built with, which this machine may lack."""
    if chosen := os.environ.get("CC", "").split():
        return [chosen]
    return [[name] for name in ("gcc", "clang", "cc") if shutil.which(name)]


@functools.cache
def _digest() -> str:
    content = b"".join(path.read_bytes() for path in (*SOURCES, *HEADERS))
    return hashlib.sha256(content + repr((_COMMON, INSTRUCTION_SETS)).encode()).hexdigest()[:8]
