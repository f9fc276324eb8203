"""The kinds of replaceable part. Nothing here imports torch until a kind is used.

A row gives a kind all that the others have: names such as `file.py:Class`, objects from Python,
checked options and saved defaults, the short form `place=name`, and a place in sweeps and reports.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kind:
    name: str
    """The engine finds the chosen part as `parts.NAME`."""
    place: str
    """The option that chooses it."""
    base_path: str | None
    """Its base class. None for a function `build(input_shape, classes, **options)`."""
    built_in_path: str | None
    """The table of hpcfl's own, by name."""
    chain: bool = False
    """Whether the option is a list of parts."""

    @property
    def base(self) -> type | None:
        return pkgutil.resolve_name(self.base_path) if self.base_path else None

    @property
    def built_in(self) -> Mapping[str, Any]:
        return pkgutil.resolve_name(self.built_in_path) if self.built_in_path else {}

    def tables(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """The place and the table of each part of this kind, in settings that are validated."""
        value: Any = settings
        for step in self.place.split("."):
            value = value.get(step, {})
        if self.chain:
            yield from ((f"{self.place}.{number}", table) for number, table in enumerate(value))
        elif value:
            yield self.place, value


# fmt: off
KINDS = [
    Kind("model", "model", None, "hpcfl.models:MODELS"),
    Kind("algorithm", "algorithm", "hpcfl:Algorithm", "hpcfl.algorithms:ALGORITHMS"),
    Kind("task", "task", "hpcfl:Task", "hpcfl.parts.tasks:TASKS"),
    Kind("criterion", "loss.criterion", "hpcfl:Criterion", None),
    Kind("sampler", "server.sampler", "hpcfl:Sampler", "hpcfl.parts.samplers:SAMPLERS"),
    Kind("aggregator", "server.aggregator", "hpcfl:Aggregator",
         "hpcfl.parts.aggregators:AGGREGATORS"),
    Kind("transforms", "client.transforms", "hpcfl:Transform",
         "hpcfl.parts.transforms:TRANSFORMS", chain=True),
]
# fmt: on


def part_tables() -> list[str]:
    """The tables that hold one part's `name` and its options."""
    return [kind.place for kind in KINDS if not kind.chain]


def part_table_of(key: str) -> str | None:
    """The one of those that a dotted key is in."""
    return next((place for place in part_tables() if key.startswith(f"{place}.")), None)
