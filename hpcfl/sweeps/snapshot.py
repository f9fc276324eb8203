"""A sweep runs a copy of the user's code, so that an edit cannot reach runs that are waiting."""

import hashlib
import pickle
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from hpcfl.cluster.launch import Order
from hpcfl.config.request import Request
from hpcfl.config.user_code import file_of, find
from hpcfl.errors import InputError, is_library
from hpcfl.files import write_whole
from hpcfl.runs.code import named_files, texts

_MOST_BYTES = 1 << 28


def take(requests: Iterable[Request], into: Path) -> dict[str, Path]:
    """Copy the files that the requests name, and what has been imported from beside them.

    Returns the copy of each of those files and of each one's folder.
    """
    named: set[Path] = set()
    modules: set[str] = set()
    for request in requests:
        named |= named_files(request.settings)
        modules |= {getattr(value, "__module__", "") for value in request.objects.values()}
    imported = _imported()
    tops = {module.partition(".")[0] for module in modules} & imported.keys()
    copies = {}
    for folder in {file.parent for file in named} | {imported[top].parent for top in tops}:
        wanted = {path for path in (*named, *imported.values()) if path.parent == folder}
        contents = _read(folder, wanted)
        digest = hashlib.sha256(pickle.dumps(sorted(contents.items()))).hexdigest()
        copy = copies[str(folder)] = into / digest[:12]
        for name, content in contents.items():
            if not (copy / name).exists():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                write_whole(copy / name, content)
        copies |= {str(file): copy / file.name for file in named if file.parent == folder}
    return copies


def unpack(order: Order) -> Request:
    """The order's request, with every part that a file defines taken from the copy."""
    for original, copy in order.copies.items():
        if not original.endswith(".py") and str(copy) not in sys.path:
            sys.path.insert(0, str(copy))
    request: Request = pickle.loads(order.request)
    objects = dict(request.objects)
    for name in texts(request.settings):
        if kept := order.copies.get(str(file_of(name))):
            objects[name] = find(f"{kept}:{name.rpartition(':')[2]}", {}, {}, name)
    return replace(request, objects=objects)


def _imported() -> dict[str, Path]:
    """The user's modules and packages that are loaded: each one's file or folder."""
    found = {}
    for name, module in list(sys.modules.items()):
        if "." in name or name == "__main__":
            continue
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and not is_library(file):
            path = Path(file).absolute()
            found[name] = path.parent if path.name == "__init__.py" else path
    return {name: path for name, path in found.items() if path.exists()}


def _read(folder: Path, wanted: set[Path]) -> dict[str, bytes]:
    contents, size = {}, 0
    for path in wanted:
        for file in path.rglob("*") if path.is_dir() else [path]:
            name = file.relative_to(folder)
            if file.is_file() and not any(p.startswith((".", "__pycache__")) for p in name.parts):
                if (size := size + file.stat().st_size) > _MOST_BYTES:
                    raise InputError(
                        f"{path}: a sweep copies your code, up to {_MOST_BYTES >> 20} MiB; "
                        "move data and results out of this package, or install it"
                    )
                contents[str(name)] = file.read_bytes()
    return contents
