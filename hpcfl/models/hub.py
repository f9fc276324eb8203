"""Find the files of a model named `hf:NAME`: in a folder, in Hugging Face's cache, or online."""

import contextlib
import importlib.util
import json
import re
from pathlib import Path

from hpcfl.data.digests import Snapshot
from hpcfl.errors import InputError

PREFIX = "hf:"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = ["model-*.safetensors", "model.safetensors-*.safetensors"]

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@([\w./-]+))?")
_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_PREPROCESSING = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")


def require_extra(place: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"{place}: needs the package {package}; install hpcfl with its transformers "
                "extra, as in pip install '.[transformers]'"
            )


def folder_of(name: str, commit: str | None = None, weights: bool = True) -> Path:
    """The local files of `hf:NAME`: its config, tokeniser and weights. The cache is asked first.

    `commit` takes the place of the revision in `hf:NAME@REVISION`.
    """
    require_extra("model.name", "transformers", "huggingface_hub")
    if (hub_name := repository_of(name)) is None:
        if not (folder := Path(name.removeprefix(PREFIX))).is_dir():
            raise InputError(
                f"model.name: there is no folder {name.removeprefix(PREFIX)}; check the path, or "
                "name a model on the hub as hf:OWNER/NAME"
            )
        return folder
    import huggingface_hub

    repository, revision = hub_name[0], commit or hub_name[1]
    wanted = f"{repository}@{revision}" if revision else repository
    options = f"and model.name={PREFIX}{wanted} " if commit else ""
    fetching = f"run `hpcfl data prepare` with the same options {options}on a node with network"
    config = cached_file(repository, "config.json", revision)
    cached = config.parent if config else None
    if cached and weights and not _has_weights(cached):
        cached = None
    if cached and any((cached / file).is_file() for file in _PREPROCESSING):
        return cached
    try:
        found = huggingface_hub.snapshot_download(
            repository,
            revision=cached.name if cached else revision,
            allow_patterns=[*_SMALL_FILES, WEIGHTS, *SHARDS] if weights else _SMALL_FILES,
            ignore_patterns=["*/*"],
        )
    except Exception as error:
        if cached:
            return cached
        raise InputError(
            f"model.name: {wanted} is no folder, is not in the Hugging Face cache and could not "
            f"be downloaded ({type(error).__name__}); check the name, or {fetching}"
        ) from error
    if weights and not _has_weights(Path(found)):
        raise InputError(
            f"model.name: no safetensors weights of {wanted} are at hand; {fetching}. If the hub "
            "has none, load the model yourself, call save_pretrained, and name that folder"
        )
    return Path(found)


def repository_of(name: str) -> tuple[str, str | None] | None:
    """The name on the hub and the revision, or None for a folder."""
    name = name.removeprefix(PREFIX)
    found = _HUB_NAME.fullmatch(name)
    return (found[1], found[2]) if found and not Path(name).is_dir() else None


def weight_files(folder: Path, place: str = "model.name") -> list[Path]:
    """Its model.safetensors, or the shards that take its place."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / INDEX).is_file():
        return shards_of(folder / INDEX, place)
    raise InputError(
        f"{place}: {folder} has no {WEIGHTS}; save the model there with save_pretrained. "
        "Weights in other forms are not loaded from a folder"
    )


def shards_of(index: Path, place: str) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        shards = [index.with_name(name) for name in names]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{place}: {index} is no index of safetensors shards ({error!r}); "
            "fetch or save the model again"
        ) from None
    for shard in shards:
        if shard.suffix != ".safetensors" or not shard.is_file():
            raise InputError(
                f"{place}: {index} lists {shard.name}, which is no safetensors file beside it; "
                "fetch or save the model again"
            )
    return shards


def model_files(folder: Path) -> list[Path]:
    """Those that make the module."""
    if not (folder / "config.json").is_file() or (folder / "adapter_config.json").exists():
        raise InputError(
            f"model.name: {folder} must hold a config.json and no adapter_config.json; name the "
            "base model's folder. To start from a run's adapters, give the run as model.init"
        )
    return [folder / "config.json", *weight_files(folder)]


def digest_of(folder: Path) -> str:
    return Snapshot({file.name: file for file in model_files(folder)}).digest()


def cached_file(repository: str, file: str, revision: str | None) -> Path | None:
    import huggingface_hub

    with contextlib.suppress(ValueError):  # A name that the hub forbids fails in the download too.
        found = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        return Path(found) if isinstance(found, str) else None
    return None


def _has_weights(folder: Path) -> bool:
    with contextlib.suppress(InputError):
        return bool(weight_files(folder))
    return False
