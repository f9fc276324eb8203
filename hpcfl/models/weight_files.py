"""Read files of weights. None of them can run code."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hpcfl.errors import InputError, is_out_of_memory

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "module")


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}); save the weights again with "
            "safetensors.torch.save_file, or give a file from torch.save the ending .pth"
        ) from None


def read_any(path: Path) -> dict[str, Tensor]:
    """A safetensors file under any name, or a file from `torch.save`."""
    with path.open("rb") as file:
        start = file.read(9)
    if path.suffix.lower() not in TORCH_SUFFIXES or (start[8:] == b"{" and start[:2] != b"PK"):
        return read_weights(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"model.init: {path} is damaged, or holds more than tensors and plain values "
            f"({type(error).__name__}). Objects are never loaded, since they can run code; "
            "save the weights alone, with torch.save(module.state_dict(), path)"
        ) from None
    if _is_state(content):
        return dict(content)
    inner = [k for k, v in content.items() if _is_state(v)] if isinstance(content, Mapping) else []
    if len(found := [name for name in _WRAPPERS if name in inner][:1] or inner) != 1:
        what = f"several sets of weights ({', '.join(map(str, found))})" if found else "no weights"
        raise InputError(
            f"model.init: {path} holds {what} by name; save one set, with "
            "torch.save(module.state_dict(), path)"
        )
    return dict(content[found[0]])


def _is_state(value: Any) -> bool:
    pairs = value.items() if isinstance(value, Mapping) else ()
    return bool(pairs) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in pairs)
