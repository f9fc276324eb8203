"""Compile the native kernels. If that fails, hpcfl is installed without them."""

import platform
import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

BUILD = runpy.run_path("hpcfl/native/build.py")


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        """With threads if the compiler has OpenMP. On macOS, a second OpenMP would abort torch."""
        flags = extension.extra_compile_args
        if sys.platform == "linux":
            extension.extra_compile_args = [*flags, "-fopenmp"]
            extension.extra_link_args = ["-fopenmp"]
            try:
                return super().build_extension(extension)
            except CCompilerError:
                extension.extra_compile_args, extension.extra_link_args = flags, []
        return super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"hpcfl.native.{BUILD['library_name'](name, precision)}",
            [str(source) for source in BUILD["SOURCES"]],
            depends=[str(header) for header in Path("hpcfl/native/c").glob("*.h")],
            extra_compile_args=instructions.flags(precision),
            optional=True,
        )
        for name, instructions in BUILD["INSTRUCTION_SETS"].items()
        if platform.machine() in instructions.machines
        for precision in BUILD["PRECISIONS"]
    ],
)
