"""Check a part's options against the signature of its class or function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from pydantic import ConfigDict, create_model

from hpcfl.options import Options, validate


class _Arguments(Options):
    # Not strict, so that a TOML list can fill a tuple.
    model_config = ConfigDict(
        strict=False, arbitrary_types_allowed=True, use_attribute_docstrings=False
    )


class _OpenArguments(_Arguments):
    model_config = ConfigDict(extra="allow")


def check_options(
    target: Callable[..., Any], options: Mapping[str, Any], place: str, skip: int = 0
) -> dict[str, Any]:
    """Check options against the signature of `target`, less its first `skip` parameters."""
    try:
        hints = get_type_hints(target, include_extras=True)
    except (NameError, TypeError):
        hints = {}
    fields: dict[str, Any] = {}
    base = _Arguments
    for parameter in list(inspect.signature(target).parameters.values())[skip:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            base = _OpenArguments
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[parameter.name] = (hints.get(parameter.name, Any), default)
    checked = validate(create_model("Arguments", __base__=base, **fields), options, place)
    # A dataclass stands a private marker in for a default that a factory makes.
    return {key: value for key, value in checked if repr(value) != "<factory>"}


def savable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a TOML file can hold, tuples as lists."""

    def plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(plain, value))
        return isinstance(value, str | int | float)

    def listed(value: Any) -> Any:
        return [listed(item) for item in value] if isinstance(value, list | tuple) else value

    return {key: listed(value) for key, value in options.items() if plain(value)}
