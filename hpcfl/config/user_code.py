"""Find a replaceable part (a model, an algorithm, a sampler...) and check its options.

A part's name is a built-in's, `file.py:Name`, or `python:Name` for an object passed from Python.
"""

import hashlib
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from hpcfl.config.arguments import check_options, savable
from hpcfl.errors import InputError, locate
from hpcfl.options import Choice, suggest

OBJECT_PREFIX = "python:"

Part = TypeVar("Part")


def file_of(name: str) -> Path | None:
    """The Python file in a name such as `methods.py:Mine`."""
    path, _, attribute = name.rpartition(":")
    return Path(path) if path.endswith(".py") and attribute else None


def find(name: str, built_in: Mapping[str, Any], objects: Mapping[str, Any], place: str) -> Any:
    """The class or function that `name` stands for."""
    if name in objects:
        return objects[name]
    if name in built_in:
        return built_in[name]
    if name.startswith(OBJECT_PREFIX):
        raise InputError(
            f"{place}: {name!r} was an object passed from Python; "
            "pass it again, or put it in a file and name it as file.py:Name"
        )
    path = file_of(name)
    if path is None:
        raise InputError(
            f"{place}: {name!r} is unknown; {suggest(name, built_in)}, or give file.py:Name"
        )
    module, attribute = _load(path, place), name.rpartition(":")[2]
    if not callable(getattr(module, attribute, None)):
        defined = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        raise InputError(f"{place}: {path} defines no {attribute}; {suggest(attribute, defined)}")
    return getattr(module, attribute)


def create(
    choice: Choice,
    base: type[Part],
    built_in: Mapping[str, Any],
    objects: Mapping[str, Any],
    place: str,
) -> tuple[Part, dict[str, Any]]:
    """The chosen part, and its table with every default filled in."""
    kind = find(choice.name, built_in, objects, f"{place}.name")
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{place}.name: {choice.name} must be a subclass of hpcfl.{base.__name__}")
    options = check_options(kind, choice.options, place)
    try:
        part = kind(**options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{place}: {locate(error)}") from error
    return part, {"name": choice.name, **savable(options), **choice.options}


def _load(path: Path, place: str) -> types.ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{place}: cannot read {path} ({error.strerror}); check the path"
        ) from None
    # Named by content and compiled here: a stale .pyc could run other code than the run records.
    name = f"hpcfl_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            exec(compile(source, str(path), "exec"), vars(module))
        except BaseException as error:
            del sys.modules[name]  # Also after Ctrl-C, or the next run would use half of the file.
            if not isinstance(error, Exception):
                raise
            raise InputError(f"{place}: {locate(error)}") from error
    return sys.modules[name]
