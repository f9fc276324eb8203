"""A sweep runs a copy of the user's code, so that an edit cannot reach runs that are waiting."""

from collections.abc import Iterable
from pathlib import Path

from hpcfl.config.imports import users_modules
from hpcfl.config.request import Request
from hpcfl.config.user_code import named_files
from hpcfl.errors import InputError
from hpcfl.runs.code import keep_for_sweep

_MOST_BYTES = 1 << 28


def take(requests: Iterable[Request], sweep: Path) -> dict[str, Path]:
    """Copy the files that the requests name, and what has been imported from beside them.

    Returns the copy of each of those files and of each one's folder.
    """
    named: set[Path] = set()
    modules: set[str] = set()
    for request in requests:
        named |= named_files(request.settings)
        modules |= {getattr(value, "__module__", "") for value in request.objects.values()}
    imported, tops = users_modules(), {module.partition(".")[0] for module in modules}
    copies = {}
    for folder in {path.parent for path in (*named, *(p for name, p in imported if name in tops))}:
        wanted = {path for path in (*named, *(p for _, p in imported)) if path.parent == folder}
        copy = copies[str(folder)] = keep_for_sweep(sweep, _read(folder, wanted))
        copies |= {str(file): copy / file.name for file in named if file.parent == folder}
    return copies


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
