"""Starting weights from files or from Hugging Face."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from hpcfl.data.dataset import some
from hpcfl.data.digests import Snapshot
from hpcfl.errors import InputError
from hpcfl.files import file_digest
from hpcfl.models import hub
from hpcfl.models.network import Network
from hpcfl.models.weight_files import TORCH_SUFFIXES, read_any

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_hub_name(init: str) -> bool:
    return bool(_HUB_NAME.fullmatch(init)) and not init.endswith((".safetensors", *TORCH_SUFFIXES))


def commit_of(init: str, fetched: Path) -> str | None:
    """None unless the weights are from the hub."""
    return fetched.parent.name if is_hub_name(init) else None


def fetch(init: str, commit: str | None = None) -> Path:
    """The file or folder that `model.init` names. The cache is asked before the network.

    `commit` takes the place of the revision in `OWNER/NAME@REVISION`.
    """
    if not is_hub_name(init):
        if not Path(init).exists():
            raise InputError(
                f"model.init: there is no file {init}; check the path, or name weights on the hub "
                "as OWNER/NAME"
            )
        return Path(init)
    try:
        import huggingface_hub
    except ImportError:
        raise InputError(
            f"model.init: {init} is a Hugging Face name; install hpcfl with its hub extra"
        ) from None
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    name, _, asked = init.partition("@")
    revision = commit or asked or None
    for file in (hub.WEIGHTS, hub.INDEX):
        if cached := hub.cached_file(name, file, revision):
            with contextlib.suppress(InputError):  # A shard may be missing.
                _files_of(cached)
                return cached
    try:
        try:
            return Path(huggingface_hub.hf_hub_download(name, hub.WEIGHTS, revision=revision))
        except EntryNotFoundError as error:
            if isinstance(error, LocalEntryNotFoundError):
                raise
            index = Path(huggingface_hub.hf_hub_download(name, hub.INDEX, revision=revision))
            huggingface_hub.snapshot_download(
                name, revision=index.parent.name, allow_patterns=hub.SHARDS
            )
            return index
    except EntryNotFoundError as error:
        if isinstance(error, LocalEntryNotFoundError):
            raise _not_at_hand(name, revision, error) from error
        raise InputError(
            f"model.init: {init} has no {hub.WEIGHTS} on the hub; fetch its weights with "
            f"`hf download {name}`, and name their file"
        ) from error
    except Exception as error:
        raise _not_at_hand(name, revision, error) from error


def digest_of(path: Path) -> str:
    first, *others = files = _files_of(path)
    return Snapshot({file.name: file for file in files}).digest() if others else file_digest(first)


def read_all(path: Path) -> dict[str, Tensor]:
    """Of a file, of the shards in an index, or of a folder that has either."""
    weights = {name: tensor for file in _files_of(path) for name, tensor in read_any(file).items()}
    for name, tensor in weights.items():
        if tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
            raise InputError(
                f"model.init: {name} in {path} is sparse, quantised or without values; "
                "save the weights as plain tensors"
            )
    return weights


def initialise(network: Network, weights: Mapping[str, Tensor], path: Path) -> list[str]:
    """Load weights from `path`. A head that is absent or made for other classes stays new.

    Returns what the user should be told.
    """
    module, notes = network.module, []
    own = module.state_dict(keep_vars=True)
    given = max(_readings(weights, own), key=lambda reading: len(reading.keys() & own.keys()))
    ties: dict[int, list[str]] = defaultdict(list)
    for name, tensor in own.items():
        ties[id(tensor)].append(name)
    for names in ties.values():
        if found := [name for name in names if name in given]:
            if not all(torch.equal(given[name], given[found[-1]]) for name in found[:-1]):
                notes.append(
                    f"warning: the model ties {' to '.join(found)}, which differ in model.init; "
                    "the last is used"
                )
            given.update(dict.fromkeys(set(names) - set(found), given[found[-1]]))
    head = _head_only(network, ties)
    if any(name not in given or given[name].shape != own[name].shape for name in head):
        given.update({name: own[name].detach() for name in head})
        notes.append("model.init has no head for these classes, so the head is new")
    faults = [f"it has no {k}" for k in own if k not in given and "num_batches_tracked" not in k]
    faults += [f"the model has no {name}" for name in given if name not in own]
    faults += [
        f"{name} is {tuple(given[name].shape)} there and {tuple(tensor.shape)} in the model"
        for name, tensor in own.items()
        if name in given and given[name].shape != tensor.shape
    ]
    if faults:
        more = f" and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(
            f"model.init: {path} does not fit the model: {'; '.join(faults[:3])}{more}. "
            "Match model.name, its options and input.channels to the file"
        )
    module.load_state_dict({**module.state_dict(), **given})
    return [*notes, *_doubts(dict(module.named_parameters()), given)]


def _doubts(parameters: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> Iterator[str]:
    """Of values that load, but are unlikely to be the weights that were meant."""
    real = [name for name, p in parameters.items() if name in given and p.is_floating_point()]
    if whole := [name for name in real if not given[name].is_floating_point()]:
        yield (
            f"warning: model.init has whole numbers for {some(whole, 3)}, which are used as they "
            "are; if the file is quantised, give the weights that it was made from"
        )
    if broken := [name for name in real if parameters[name].isnan().any()]:
        yield f"warning: model.init has NaN in {some(broken, 3)}; give an earlier checkpoint"


def _not_at_hand(name: str, revision: str | None, error: Exception) -> InputError:
    command = f"hf download {name}" + (f" --revision {revision}" if revision else "")
    return InputError(
        f"model.init: {name} is not in the Hugging Face cache and could not be downloaded "
        f"({type(error).__name__}); check the name, or run `{command}` on a node with network"
    )


def _files_of(path: Path) -> list[Path]:
    if path.is_dir():
        return hub.weight_files(path, "model.init")
    return hub.shards_of(path, "model.init") if path.suffix == ".json" else [path]


def _readings(weights: Mapping[str, Tensor], own: Collection[str]) -> Iterator[dict[str, Tensor]]:
    """As they are named, and then without what wrappers of the module add to the names."""

    def bare(name: str) -> str:
        *layers, last = name.split(".")
        return ".".join([*(layer for layer in layers if layer not in _WRAPPERS), last])

    yield dict(weights)
    ours = {bare(name): name for name in own}
    named = {bare(name): tensor for name, tensor in weights.items()}
    while len(named) == len(weights) and len(ours) == len(own):
        yield {ours.get(name, name): tensor for name, tensor in named.items()}
        if len({name.partition(".")[0] for name in named}) != 1 or not all("." in k for k in named):
            break
        named = {name.partition(".")[2]: tensor for name, tensor in named.items()}


def _head_only(network: Network, ties: Mapping[int, list[str]]) -> list[str]:
    """The names of the head's tensors, without those that it shares with another layer."""
    inside = set(network.head.modules()) if network.head_name is not None else set()
    layers = dict(network.module.named_modules(remove_duplicate=False))
    return [
        name
        for names in ties.values()
        if all(layers.get(name.rpartition(".")[0]) in inside for name in names)
        for name in names
    ]
