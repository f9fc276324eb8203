import ast
from pathlib import Path

import hpcfl

PACKAGE = Path(hpcfl.__file__).parent
LAYERS = """cli api sweeps cluster report experiment runs config engine stacking
algorithms parts models data mpi options signals files keys clock errors""".split()  # noqa: SIM905


def imports():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not layer.startswith("__"):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, f"{prefix}{alias.name}".split(".")) for alias in node.names)


def test_imports_point_down_the_layers():
    ours = {(layer, name[1]) for layer, name in imports() if name[0] == "hpcfl" and name[1:]}
    assert not {(a, b) for a, b in ours if b in LAYERS and LAYERS.index(b) < LAYERS.index(a)}


def test_only_the_mpi_package_imports_mpi4py():
    assert {layer for layer, name in imports() if name[0] == "mpi4py"} == {"mpi"}
