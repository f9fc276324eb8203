"""Look for a module in some of the user's folders, without importing it."""

import functools
import itertools
import os
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from hpcfl.errors import is_library

SearchPath = tuple[Path, ...]
"""The folders beside one file, in order: that of its copy, if it has one, and its own."""
Scope = tuple[SearchPath, ...]
"""Those of all the files whose code may be running."""


_MOST_FOLDERS = 2000


def spec_in(folders: Iterable[Path], name: str) -> ModuleSpec | None:
    """A folder without `__init__.py` counts if it holds Python files, and merges with no other."""
    folders = list(folders)
    spec = PathFinder.find_spec(name, list(map(str, folders)))
    if spec is None or spec.has_location:
        return spec
    spec.submodule_search_locations = [str(f / name) for f in folders if _holds_python(f / name)]
    return spec if spec.submodule_search_locations else None


def _holds_python(folder: Path) -> bool:
    inside = itertools.islice(os.walk(folder), _MOST_FOLDERS)
    return any(name.endswith(".py") for _, _, names in inside for name in names)


def places_of(spec: Any) -> list[str]:
    """A package's folders, or a module's file."""
    if not isinstance(spec, ModuleSpec):
        return []
    return list(spec.submodule_search_locations or [str(spec.origin)] * spec.has_location)


@functools.cache
def warn_if_passed_over(name: str, found: str, scope: Scope) -> None:
    beside = [place for path in scope for place in places_of(spec_in(path, name))]
    folders = {folder.resolve() for path in scope for folder in path}
    if beside and not is_library(found) and Path(found).parent.resolve() not in folders:
        print(
            f"warning: `import {name}` gives {found}, which comes first on Python's path, and not "
            f"{beside[0]}; if you meant that one, rename either",
            file=sys.stderr,
        )
