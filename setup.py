"""Compile the native kernels. If that fails, hpcfl is installed without them."""

import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

BUILD = runpy.run_path("hpcfl/native/build.py")
FILES = [*BUILD["SOURCES"], *BUILD["HEADERS"]]
LIBRARIES = {
    f"hpcfl.native.{BUILD['library_name'](name, precision)}": (name, precision)
    for name, instructions in BUILD["INSTRUCTION_SETS"].items()
    if platform.machine() in instructions.machines
    for precision in BUILD["PRECISIONS"]
}


class BuildKernels(build_ext):
    def run(self) -> None:
        """Leaves nothing of an earlier build, which a wheel would take in."""
        self.parallel = self.parallel or True
        folder = FILES[0].parent
        for path in Path(self.build_lib, folder).glob("*"):
            if folder / path.name not in FILES:
                path.unlink()
        super().run()
        for path in folder.glob("*.so") if self.inplace else ():
            if ".".join([*folder.parts, path.name.partition(".")[0]]) not in LIBRARIES:
                path.unlink()

    def build_extension(self, extension: Extension) -> None:
        path = Path(self.get_ext_fullpath(extension.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        if fault := BUILD["compile_library"](*LIBRARIES[extension.name], path):
            raise CompileError(fault)


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[Extension(name, sources=[], optional=True) for name in LIBRARIES],
)
