"""Give each of a user's files the modules of its own project, as they are now.

Python keeps one module for each name. Left to it, `import blocks` in `b/net.py` would get the
`a/blocks.py` that an earlier run imported, or the text that `b/blocks.py` had before an edit. So
the modules that users' files import are *tracked*: they are in `sys.modules` while a file that uses
them runs, and make way for those of other files. What a file adds to `sys.path` does the same.

A name is looked for on `sys.path`, then beside the file, then in the folders of other files.
"""

import builtins
import functools
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from hpcfl.errors import InputError, is_library

SearchPath = tuple[Path, ...]
"""The folders beside one file, in order: that of its copy, if it has one, and its own."""
Scope = tuple[SearchPath, ...]
"""Those of all the files whose code may be running."""

_TRACKED = object()
"""The `loader_state` in a tracked module's spec."""
_MOST_FOLDERS = 2000


@dataclass
class _Project:
    """What the files of one folder have brought in."""

    modules: dict[str, ModuleType] = field(default_factory=dict)
    prepended: list[str] = field(default_factory=list)
    appended: list[str] = field(default_factory=list)


@dataclass
class _Tracker:
    scopes: list[Scope] = field(default_factory=list)
    """The innermost is last."""
    callers_path: list[str] = field(default_factory=list)
    """`sys.path` outside them all."""
    fallback: dict[Path, None] = field(default_factory=dict)
    projects: dict[Path, _Project] = field(default_factory=lambda: defaultdict(_Project))
    names: set[str] = field(default_factory=set)
    loaded: dict[tuple[str, str], ModuleType] = field(default_factory=dict)
    """By name and file, so that two files which import one module share it."""
    sources: dict[Path, bytes] = field(default_factory=dict)
    edition: int = 0

    def find_spec(self, name: str, package_path: Any = None, target: Any = None) -> Any:
        scope = self.scopes[-1] if self.scopes else ()
        if package_path is None:
            spec = None if name in sys.stdlib_module_names else self._top_level(name, scope)
        else:
            tracked = _is_tracked(sys.modules.get(name.partition(".")[0]))
            spec = PathFinder.find_spec(name, package_path) if tracked else None
        if spec is None:
            return None
        self.names.add(name)
        spec.loader_state = _TRACKED
        if target is None and (module := self.loaded.get((name, str(spec.origin)))):
            spec.loader = _Loaded(module)  # type: ignore[assignment]
        elif isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, scope)
        return spec

    def take_out(self) -> dict[str, ModuleType]:
        """Remove the tracked modules from `sys.modules`."""
        taken = {n: sys.modules.pop(n) for n in self.names if _is_tracked(sys.modules.get(n))}
        self.loaded |= {(n, file): m for n, m in taken.items() if (file := vars(m).get("__file__"))}
        return taken

    def _top_level(self, name: str, scope: Scope) -> ModuleSpec | None:
        """None leaves the name to Python."""
        usual = PathFinder.find_spec(name)
        places = _places(usual)
        if any(map(is_library, places)):
            return None
        on_path = [Path(place).parent.resolve() for place in places]
        added = {Path(entry).resolve() for entry in sys.path if entry not in self.callers_path}
        was_added = bool(scope and added.intersection(on_path))
        if usual and usual.has_location:
            for path in scope:
                if on_path[0] in map(Path.resolve, path):
                    return _spec_in(path, name)  # A copy comes before its original.
            return usual if was_added else None

        beside = {_places(spec)[0]: spec for path in scope if (spec := _spec_in(path, name))}
        if len(beside) > 1:
            raise InputError(
                f"{name} could mean {' or '.join(beside)}, since this run has parts from both "
                "folders; use an import statement, or rename one of the two"
            )
        spec = next(iter(beside.values()), None) or _spec_in(self.fallback, name)
        if spec is None and was_added:
            spec = ModuleSpec(name, None, is_package=True)
        if spec and not spec.has_location:
            spec.submodule_search_locations = [*_places(spec), *places]
        return spec


_tracker = _Tracker()


def fall_back_on(folders: Iterable[Path]) -> None:
    """Look in these folders for a module that is nowhere else, before any given earlier."""
    _tracker.fallback = dict.fromkeys(folders) | _tracker.fallback
    if _tracker not in sys.meta_path:
        sys.meta_path.insert(0, _tracker)


@contextmanager
def importing_from(scope: Scope) -> Iterator[None]:
    """For loading or running the files that have these search paths."""
    if not scope or _tracker.scopes[-1:] == [scope]:
        yield
        return
    fall_back_on(path[-1] for path in scope)
    outer_modules, outer_path = _tracker.take_out(), list(sys.path)
    if not _tracker.scopes:
        _tracker.callers_path = outer_path
    projects, base = [_tracker.projects[path[-1]] for path in scope], _tracker.callers_path
    sys.path[:] = base
    for project in projects:
        sys.path[:] = [*project.prepended, *sys.path, *project.appended]
        for name, module in project.modules.items():
            if all(other.modules.get(name, module) is module for other in projects):
                sys.modules.setdefault(name, module)
    _tracker.scopes.append(scope)
    try:
        yield
    finally:
        _tracker.scopes.pop()
        modules = _tracker.take_out()
        if len(projects) == 1:
            projects[0].modules |= modules
            projects[0].prepended = list(itertools.takewhile(lambda e: e not in base, sys.path))
            projects[0].appended = [e for e in sys.path if e not in (*base, *projects[0].prepended)]
        fall_back_on(Path(entry) for entry in sys.path if entry not in base)
        sys.path[:] = outer_path
        # Outside any scope they stay within reach, for the caller to pickle a model's classes.
        tops = {name.partition(".")[0] for name in outer_modules}
        free = {n: m for n, m in modules.items() if n.partition(".")[0] not in tops}
        sys.modules.update(outer_modules | ({} if _tracker.scopes else free))


def builtins_for(scope: Scope) -> dict[str, Any]:
    """For a module whose import statements must find the same modules whenever they run."""

    def import_in_scope(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        with importing_from(scope):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            found = None if level else sys.modules.get(name.partition(".")[0])
        if places := _places(getattr(found, "__spec__", None)):
            _warn_if_passed_over(name.partition(".")[0], places[0], scope)
        return module

    return vars(builtins) | {"__import__": import_in_scope}


def path_additions() -> dict[Path, tuple[list[str], list[str]]]:
    """By folder, what its files have put before and after `sys.path`."""
    found = {home: (p.prepended, p.appended) for home, p in _tracker.projects.items()}
    return {home: entries for home, entries in found.items() if any(entries)}


def adopt_path_additions(additions: Mapping[Path, tuple[list[str], list[str]]]) -> None:
    """For running copies of those files, which would work out other paths from their own."""
    for home, entries in additions.items():
        _tracker.projects[home].prepended, _tracker.projects[home].appended = entries


def forget_edited() -> None:
    """Before a run loads its files: if a tracked module has been edited, all of them load anew."""
    if all(file.is_file() and file.read_bytes() == text for file, text in _tracker.sources.items()):
        return
    _tracker.take_out()
    for table in (_tracker.projects, _tracker.loaded, _tracker.sources):
        table.clear()
    _tracker.edition += 1


def edition() -> int:
    """Rises when tracked modules are forgotten, since the files that import them must be too."""
    return _tracker.edition


def users_modules() -> set[tuple[str, Path]]:
    """The name of each top-level module or package of the user's so far, and its file or folder."""
    found = set()
    for name, module in [*sys.modules.items(), *((n, m) for (n, _), m in _tracker.loaded.items())]:
        file = getattr(module, "__dict__", {}).get("__file__")
        if "." in name or name == "__main__" or not isinstance(file, str):
            continue
        if file.endswith(".py") and not is_library(file) and (path := Path(file)).exists():
            found.add((name, (path.parent if path.name == "__init__.py" else path).absolute()))
    return found


class _Loader(SourceFileLoader):
    """Notes the text that it runs. It uses no .pyc, which can miss an edit within one second."""

    def __init__(self, name: str, path: str, scope: Scope) -> None:
        super().__init__(name, path)
        self._scope = scope

    def get_code(self, fullname: str) -> CodeType:
        source = _tracker.sources[Path(self.path)] = self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = builtins_for(self._scope)
        super().exec_module(module)


@dataclass
class _Loaded:
    """Brings back a module that has made way. An import gives whatever is left in `sys.modules`."""

    module: ModuleType

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        sys.modules[blank.__name__] = self.module


@functools.cache
def _warn_if_passed_over(name: str, found: str, scope: Scope) -> None:
    beside = [place for path in scope for place in _places(_spec_in(path, name))]
    folders = {folder.resolve() for path in scope for folder in path}
    if beside and not is_library(found) and Path(found).parent.resolve() not in folders:
        print(
            f"warning: `import {name}` gives {found}, which comes first on Python's path, and not "
            f"{beside[0]}; if you meant that one, rename either",
            file=sys.stderr,
        )


def _spec_in(folders: Iterable[Path], name: str) -> ModuleSpec | None:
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


def _places(spec: Any) -> Sequence[str]:
    """A package's folders, or a module's file."""
    if not isinstance(spec, ModuleSpec):
        return []
    return list(spec.submodule_search_locations or [str(spec.origin)] * spec.has_location)


def _is_tracked(module: Any) -> bool:
    spec = getattr(module, "__dict__", {}).get("__spec__")
    return getattr(spec, "loader_state", None) is _TRACKED
