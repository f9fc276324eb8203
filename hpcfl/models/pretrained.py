"""Starting weights from a safetensors file or from Hugging Face."""

import re
from pathlib import Path

import safetensors.torch
from torch import Tensor

from hpcfl.errors import InputError
from hpcfl.models.network import Network

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def is_hub_name(init: str) -> bool:
    return bool(_HUB_NAME.fullmatch(init)) and not init.endswith(_FILE_SUFFIXES)


def fetch(init: str) -> Path:
    """The file that `model.init` names. A cached download is used without asking the network."""
    if not is_hub_name(init):
        if not Path(init).is_file():
            raise InputError(f"model.init: there is no file {init}; check the path")
        return Path(init)
    try:
        import huggingface_hub
    except ImportError:
        raise InputError(
            f"model.init: {init} is a Hugging Face name; install hpcfl with its hub extra"
        ) from None
    cached = huggingface_hub.try_to_load_from_cache(init, "model.safetensors")
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(init, "model.safetensors"))
    except Exception as error:
        raise InputError(
            f"model.init: {init} is not in the Hugging Face cache and could not be downloaded "
            f"({type(error).__name__}); check the name, or run `hf download {init} "
            "model.safetensors` on a node with network"
        ) from error


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}); save the weights again with "
            "safetensors.torch.save_file. Pickled weights are never loaded"
        ) from None


def initialise(network: Network, path: Path) -> str | None:
    """Load the file. A head that is absent or made for other classes stays new, with a note."""
    given, own = read_weights(path), network.module.state_dict()
    head = network.names_in(network.head) if network.head_name is not None else ()
    keeps_head = any(name not in given or given[name].shape != own[name].shape for name in head)
    if keeps_head:
        given.update({name: own[name] for name in head})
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
    network.module.load_state_dict({**own, **given})
    return "model.init has no head for these classes, so the head is new" if keeps_head else None
