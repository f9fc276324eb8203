"""Check settings and make the parts that they name. No data is read and no model is built."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpcfl.algorithms import ALGORITHMS
from hpcfl.config.arguments import check_options, savable
from hpcfl.config.overrides import Settings, apply, leaves
from hpcfl.config.schema import Config
from hpcfl.config.user_code import create, find
from hpcfl.data.prepare import check_classes, check_targets, prepare
from hpcfl.engine.hardware import EngineOptions
from hpcfl.errors import InputError
from hpcfl.models import MODELS
from hpcfl.options import Choice, validate
from hpcfl.parts import Parts
from hpcfl.parts.aggregators import AGGREGATORS, Aggregator
from hpcfl.parts.algorithm import Algorithm
from hpcfl.parts.samplers import SAMPLERS, Sampler
from hpcfl.parts.tasks import TASKS, Task
from hpcfl.parts.transforms import TRANSFORMS, Transform

BUILT_IN: tuple[Mapping[str, Any], ...] = (
    MODELS,
    ALGORITHMS,
    TASKS,
    SAMPLERS,
    TRANSFORMS,
    AGGREGATORS,
)


@dataclass(frozen=True)
class Assembly:
    config: Config
    """With the parts' defaults filled in. Only the engine's options may still be `auto`."""
    parts: Parts
    build_model: Callable[..., Any]

    def with_engine(self, engine: EngineOptions) -> "Assembly":
        return replace(self, config=self.config.model_copy(update={"engine": engine}))

    def prepare_stores(self, with_source: bool = True) -> dict[str, Path]:
        """Build what is missing. The stores by place: `source`, `target`, `targets.NAME`."""
        config, categorical = self.config, self.parts.task.categorical
        stores, size = {}, config.input.size
        if with_source:
            stores["source"] = prepare(config.source, config.partition, categorical, "source", size)
        for place, data in config.all_targets.items():
            stores[place] = prepare(data, None, categorical, place, size)
        check_classes(stores)
        if with_source:
            check_targets(stores)
        return stores


def assemble(
    settings: Settings, objects: Mapping[str, Any], saved: Settings | None = None
) -> Assembly:
    """`saved` is the config of the run that is being resumed: `auto` then means its value."""
    config = validate(Config, {"source": {}, **settings})
    changes: dict[str, Any] = {}

    def part(choice: Choice, base: type[Any], built_in: Mapping[str, Any], place: str) -> Any:
        made, changes[place] = create(choice, base, built_in, objects, place)
        return made

    chain = [
        create(choice, Transform, TRANSFORMS, objects, f"client.transforms.{number}")
        for number, choice in enumerate(config.client.transforms)
    ]
    parts = Parts(
        algorithm=part(config.algorithm, Algorithm, ALGORITHMS, "algorithm"),
        task=part(config.task, Task, TASKS, "task"),
        sampler=part(config.server.sampler, Sampler, SAMPLERS, "server.sampler"),
        transforms=tuple(transform for transform, _ in chain),
        aggregator=part(config.server.aggregator, Aggregator, AGGREGATORS, "server.aggregator"),
    )
    if not parts.task.better or set(parts.task.better.values()) - {"higher", "lower"}:
        raise InputError(
            f'{config.task.name}: better must give "higher" or "lower" for each metric'
        )
    build = find(config.model.name, MODELS, objects, "model.name")
    options = check_options(build, config.model.options, "model", skip=2)
    changes["model"] = {"name": config.model.name, **savable(options), **config.model.options}
    changes["client.transforms"] = [table for _, table in chain]

    given, before = dict(leaves(config.settings())), dict(leaves(saved or {}))
    autos = {"partition.seed": config.seed, "client.horizon": max(1, config.rounds)}
    for key in ("client.horizon", "engine.device", "engine.stack_size", "engine.threads"):
        autos[key] = before.get(key, autos.get(key, "auto"))
    changes.update({key: value for key, value in autos.items() if given[key] == "auto"})
    config = validate(Config, apply(config.settings(), list(changes.items())))
    return Assembly(config, parts, functools.partial(build, **options))
