"""Give each of a user's files the modules that lie beside it, as they are now.

Python keeps one module for each name. Left to it, `import blocks` in `b/net.py` would get the
`a/blocks.py` that an earlier run imported, or the text that `b/blocks.py` had before an edit.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from hpcfl.errors import InputError, is_library

SearchPath = tuple[Path, ...]
"""The folders that one file imports from, in order."""

_modules: dict[SearchPath, dict[str, ModuleType]] = defaultdict(dict)
"""What has been imported from each. `sys.modules` has room for only one of each name."""
_sources: dict[SearchPath, dict[Path, bytes]] = defaultdict(dict)
_editions: Counter[SearchPath] = Counter()


@contextmanager
def importing_from(paths: Sequence[SearchPath]) -> Iterator[None]:
    """Within this, a module in one of the folders wins over any other of the user's by that name.

    Python's own modules and installed packages win over both.
    """
    if not paths:
        yield
        return
    for path in paths:
        _forget_if_edited(path)
        sys.path += [str(folder) for folder in dict.fromkeys(path) if str(folder) not in sys.path]
    finder = _Finder(paths)
    wrong = {name for name in list(sys.modules) if "." not in name and finder.contradicts(name)}
    displaced = _remove(wrong)
    for path in paths:
        for name, module in _modules[path].items():
            if finder.homes(_top(name)) == [path]:
                sys.modules.setdefault(name, module)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name, path in finder.found.items():
            if name in sys.modules:
                _modules[path][name] = sys.modules[name]
        _remove(wrong)
        sys.modules.update(displaced)


def edition(path: SearchPath) -> int:
    """Rises when a module from there is edited, since the files that import it must load anew."""
    return _editions[path]


def users_modules() -> set[tuple[str, Path]]:
    """The name of each top-level module or package of the user's so far, and its file or folder."""
    found = set()
    for name, module in [*sys.modules.items(), *(i for t in _modules.values() for i in t.items())]:
        file = getattr(module, "__dict__", {}).get("__file__")
        if "." in name or name == "__main__" or not isinstance(file, str):
            continue
        if file.endswith(".py") and not is_library(file) and (path := Path(file)).exists():
            found.add((name, (path.parent if path.name == "__init__.py" else path).absolute()))
    return found


class _Finder:
    def __init__(self, paths: Sequence[SearchPath]) -> None:
        self._paths = paths
        self.found: dict[str, SearchPath] = {}

    def homes(self, name: str) -> list[SearchPath]:
        """The search paths that have a top-level module of this name."""
        return [path for path in self._paths if _spec_in(path, name)]

    def contradicts(self, name: str) -> bool:
        """Whether the loaded module of this name is not the one that these folders mean by it."""
        places = _places(getattr(sys.modules.get(name), "__dict__", {}).get("__spec__"))
        if name == "__main__" or not places or is_library(places[0]):
            return False
        homes = self.homes(name)
        meant = [_places(_spec_in(path, name))[0] for path in homes]
        return any(Path(place).resolve() != Path(places[0]).resolve() for place in meant)

    def find_spec(self, name: str, package_path: Any = None, target: Any = None) -> Any:
        top = _top(name)
        homes = [] if top in sys.stdlib_module_names else self.homes(top)
        usual = _places(PathFinder.find_spec(top)) if homes else []
        if not homes or (usual and is_library(usual[0])):
            return None
        if len({_places(_spec_in(path, top))[0] for path in homes}) > 1:
            raise InputError(
                f"{top} is a module in both {homes[0][-1]} and {homes[1][-1]}, and this run has "
                "parts from both; import it at the top of your file, or rename one of the two"
            )
        spec = PathFinder.find_spec(name, package_path) if package_path else _spec_in(homes[0], top)
        if spec:
            self.found[name] = homes[0]
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, spec.loader.path, _sources[homes[0]])
        return spec


class _Loader(SourceFileLoader):
    """Notes the text that it runs. It uses no .pyc, which can miss an edit within one second."""

    def __init__(self, name: str, path: str, sources: dict[Path, bytes]) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_code(self, fullname: str) -> CodeType:
        source = self._sources[Path(self.path)] = self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


def _forget_if_edited(path: SearchPath) -> None:
    if all(file.is_file() and file.read_bytes() == text for file, text in _sources[path].items()):
        return
    for name, module in _modules.pop(path, {}).items():
        if sys.modules.get(name) is module:
            del sys.modules[name]
    del _sources[path]
    _editions[path] += 1


def _spec_in(path: SearchPath, name: str) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, [str(folder) for folder in path])
    if spec is None or spec.origin:
        return spec
    # A folder without __init__.py. As Python has it, it would take in its namesakes elsewhere.
    folders = [str(folder / name) for folder in path if any((folder / name).glob("*.py"))]
    spec.submodule_search_locations = folders
    return spec if folders else None


def _places(spec: Any) -> list[str]:
    """A module's file, or the folders of a package that has none."""
    if not isinstance(spec, ModuleSpec):
        return []
    return [str(spec.origin)] if spec.has_location else list(spec.submodule_search_locations or ())


def _remove(names: set[str]) -> dict[str, ModuleType]:
    """Take top-level modules out of `sys.modules`, each with its submodules."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in names}


def _top(name: str) -> str:
    return name.partition(".")[0]
