"""Check the `[model]` table, and make its builder."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hpcfl.config.arguments import check_options, savable
from hpcfl.config.user_code import find
from hpcfl.errors import InputError
from hpcfl.models import MODELS, hub
from hpcfl.models.builder import Builder
from hpcfl.models.hub_modules import HubModel
from hpcfl.models.lora import LoraOptions
from hpcfl.options import validate


def make_builder(
    table: Mapping[str, Any], objects: Mapping[str, Any], copies: Mapping[str, Path]
) -> tuple[Builder, dict[str, Any]]:
    """The builder, and the values of the options that the table leaves out."""
    name = table["name"]
    given = {k: v for k, v in table.items() if k not in ("name", "init", "head")}
    build: Callable[..., Any]
    if name.startswith(hub.PREFIX) and name not in objects:
        hub.require_extra("model.name", "transformers")
        build = HubModel(name)
    else:
        build = find(name, MODELS, objects, "model.name", copies)
    ours = {k: given.pop(k) for k in ("lora", "save_frozen") if k in given and not _takes(build, k)}
    options = check_options(build, given, "model", skip=2)
    lora = _lora(ours.get("lora", False))
    if not isinstance(saves_frozen := ours.get("save_frozen", lora is None), bool):
        raise InputError(f"model.save_frozen: must be true or false, got {saves_frozen!r}")
    if lora and saves_frozen:
        raise InputError("model.save_frozen: under model.lora the base is never saved; remove it")
    saved = {k: v for k, v in savable(options).items() if k not in given}
    # What is off or at its default is left out, so that one run has one config.
    if "lora" in ours:
        saved["lora"] = lora.model_dump(exclude_none=True) if lora else None
    if "save_frozen" in ours and saves_frozen == (lora is None):
        saved["save_frozen"] = None
    return Builder(build, options, lora, saves_frozen), saved


def _takes(build: Callable[..., Any], option: str) -> bool:
    """A function that can take the option gets it, as it did before hpcfl had one of that name."""
    parameters = list(inspect.signature(build).parameters.values())[2:]
    return any(p.name == option or p.kind is p.VAR_KEYWORD for p in parameters)


def _lora(value: Any) -> LoraOptions | None:
    if value is False:
        return None
    hub.require_extra("model.lora", "peft")
    if value is not True and not isinstance(value, dict):
        raise InputError(f"model.lora: must be a table such as {{ rank = 8 }}, got {value!r}")
    return validate(LoraOptions, {} if value is True else value, "model.lora")
