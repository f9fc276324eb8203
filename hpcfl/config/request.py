"""What a user asks for, in a form that can be passed to other processes."""

import dataclasses
import functools
import hashlib
import inspect
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcfl.config.layers import NAMED_TABLES, Settings, apply, data_tables, leaves
from hpcfl.errors import InputError, is_library
from hpcfl.parts import OBJECT_PREFIX, savable


@dataclass(frozen=True)
class Request:
    settings: Settings
    """Plain TOML values. An object from Python stands there as `python:Name`."""
    out: Path
    force: bool = False
    """Go on although the user's code has changed."""
    pretrained: Path | None = None
    """A finished run to fine-tune, in place of pretraining."""
    objects: dict[str, Any] = field(default_factory=dict)
    """The class or function behind each `python:Name`."""
    digests: dict[str, str] = field(default_factory=dict)
    """A hash of each one's source."""


def make_request(
    settings: Settings, out: Path, force: bool = False, pretrained: Path | None = None
) -> Request:
    """Put names in the place of objects, and files in the place of arrays."""
    objects: dict[str, Any] = {}
    digests: dict[str, str] = {}

    def table_for(value: Any) -> Any:
        if isinstance(value, str | int | float | dict | list):
            return value
        kind, options, hidden = _take_apart(value)
        name = _built_in_name(kind)
        if name is None:
            name = f"{OBJECT_PREFIX}{getattr(kind, '__name__', type(kind).__name__)}"
            if objects.setdefault(name, kind) is not kind:
                raise InputError(f"two different objects are both called {name}; rename one")
            digests[name] = hashlib.sha256(_fingerprint(kind, set()).encode()).hexdigest()
        if hidden:
            raise InputError(
                f"{name}: the option {hidden[0]} cannot be saved in a config; "
                "options must be numbers, text, true or false, or lists of those"
            )
        return {"name": name, **options}

    settings, given = apply(settings, []), dict(leaves(settings))
    for place in NAMED_TABLES:
        if not isinstance(value := given.get(f"{place}.name", ""), str | int | float | dict | list):
            beside = [(k, v) for k, v in given.items() if k.startswith(f"{place}.")]
            changes = [(place, table_for(value)), *(c for c in beside if c[0] != f"{place}.name")]
            settings = apply(apply(settings, [(place, None)]), changes)
    if isinstance(chain := given.get("client.transforms"), list):
        settings["client"]["transforms"] = [table_for(transform) for transform in chain]
    for place, table in data_tables(settings).items():
        if isinstance(table, dict):
            _save_data(table, place)
    return Request(settings, out.expanduser().absolute(), force, pretrained, objects, digests)


def _save_data(table: Settings, place: str) -> None:
    """Arrays are named as in an `.npz` file; torch Datasets by their split, or as `dataset`."""
    splits = ("_train", "_validation", "_val", "_test")
    objects = [key for key, value in table.items() if not isinstance(value, str | int | float)]
    arrays = {k: table.pop(k) for k in objects if k.endswith(splits) or k in ("x", "y", "client")}
    datasets = {k: table.pop(k) for k in objects if k == "dataset" or f"_{k}" in splits}
    if arrays or datasets:
        from hpcfl.data.objects import drain, save_arrays

        for key, dataset in datasets.items():
            suffix = "" if key == "dataset" else f"_{key}"
            arrays |= {k + suffix: v for k, v in drain(dataset, f"{place}.{key}").items()}
        table.pop("root", None)
        table["dataset"] = str(save_arrays(arrays))


def _take_apart(value: Any) -> tuple[Any, dict[str, Any], list[str]]:
    """The class or function, its options, and those options that a config cannot hold."""
    if hasattr(value, "state_dict") and not isinstance(value, type):
        raise InputError(
            "model: pass a function build(input_shape, classes) that makes the module, not the "
            "module itself, so that its weights follow from the seed. model.init loads weights"
        )
    options: dict[str, Any] = {}
    if isinstance(value, functools.partial) and not value.args:
        value, options = value.func, value.keywords
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        options = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        value = type(value)
    options = {k: v.item() if getattr(v, "shape", None) == () else v for k, v in options.items()}
    saved = savable(options)
    return value, saved, [k for k, v in options.items() if k not in saved and v is not None]


def _built_in_name(kind: Any) -> str | None:
    from hpcfl.config.assembly import BUILT_IN

    return next((name for table in BUILT_IN for name, v in table.items() if v is kind), None)


def _fingerprint(value: Any, seen: set[int]) -> str:
    """The source of a class or function, and of what it uses from the same script or notebook."""
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if isinstance(value, list | tuple):
        return repr([_fingerprint(item, seen) for item in value])
    if isinstance(value, dict):
        return _fingerprint(list(value.items()), seen)
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    if isinstance(value, functools.partial):
        return _fingerprint([value.func, value.args, value.keywords], seen)
    if isinstance(value, types.CodeType):
        return _fingerprint([value.co_code, value.co_consts, value.co_names], seen)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _fingerprint(value.tolist(), seen)
    if id(value) in seen or not _is_users(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    seen.add(id(value))
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if k == "__init__" or k[:2] != "__"}
        members = {k: getattr(v, "__func__", getattr(v, "fget", v)) for k, v in members.items()}
        return _fingerprint([value.__bases__, members], seen)
    if not isinstance(value, types.FunctionType):
        return _fingerprint([type(value), getattr(value, "__dict__", None)], seen)
    try:
        code: Any = inspect.getsource(value)
    except OSError:
        code = value.__code__
    names = sorted(_global_names(value.__code__) & value.__globals__.keys())
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return _fingerprint(
        [code, value.__defaults__, cells, [value.__globals__[n] for n in names]], seen
    )


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_users(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return False
    module = getattr(value, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (module != "builtins" and not is_library(file or ""))
