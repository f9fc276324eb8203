"""A config apart from its defaults, so that an option added to hpcfl strands no saved run."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from hpcfl.algorithms import ALGORITHMS
from hpcfl.config.arguments import savable
from hpcfl.config.overrides import Settings
from hpcfl.config.schema import Config
from hpcfl.models import MODELS
from hpcfl.options import validate
from hpcfl.parts.aggregators import AGGREGATORS
from hpcfl.parts.samplers import SAMPLERS
from hpcfl.parts.tasks import TASKS
from hpcfl.parts.transforms import TRANSFORMS


def with_defaults(saved: Mapping[str, Any]) -> Settings:
    """A saved config, with every option that has been added since at its default."""
    settings = validate(Config, saved).settings()
    for table, defaults in _built_in_parts(settings):
        table.update(defaults | table)
    return settings


def without_defaults(config: Config) -> Settings:
    settings = config.settings()
    for table, defaults in _built_in_parts(settings):
        for name, default in defaults.items():
            if table.get(name) == default:
                del table[name]
    return _pruned(validate(Config, settings).model_dump(exclude_defaults=True))


def _built_in_parts(settings: Settings) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each one's table and defaults. Those of a user's part may change with its code."""
    tables: list[tuple[dict[str, Any], Mapping[str, Any]]] = [
        (settings["model"], MODELS),
        (settings["algorithm"], ALGORITHMS),
        (settings["task"], TASKS),
        (settings["server"]["sampler"], SAMPLERS),
        (settings["server"]["aggregator"], AGGREGATORS),
        *((table, TRANSFORMS) for table in settings["client"]["transforms"]),
    ]
    for table, built_in in tables:
        if part := built_in.get(table["name"]):
            parameters = inspect.signature(part).parameters.values()
            yield table, savable({parameter.name: parameter.default for parameter in parameters})


def _pruned(table: Mapping[str, Any]) -> Settings:
    """Without the tables that are left empty."""
    inner = {k: _pruned(v) if isinstance(v, dict) else v for k, v in table.items()}
    return {key: value for key, value in inner.items() if value != {}}
