"""Named vectors and tensors as one flat table of tensors, which can be packed or saved."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hpcfl.engine.hardware import Hardware
from hpcfl.parts.vector import Vector, as_rows, from_rows
from hpcfl.parts.views import State


def flatten(group: str, values: Mapping[str, Any]) -> dict[str, Tensor]:
    """`group/name` for a tensor, and `group/name/parameter` for each part of a vector."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Vector):
            flat.update({f"{group}/{name}/{part}": tensor for part, tensor in value.items()})
        else:
            flat[f"{group}/{name}"] = value
    return flat


def unflatten(group: str, flat: Mapping[str, Tensor]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, tensor in flat.items():
        prefix, name, *part = key.split("/", 2)
        if prefix == group and part:
            values.setdefault(name, {})[part[0]] = tensor
        elif prefix == group:
            values[name] = tensor
    return {name: Vector(v) if isinstance(v, dict) else v for name, v in values.items()}


def to_device(state: State, hardware: Hardware) -> dict[str, Any]:
    """A method's state as tensors on the device, with floats in the weights' type."""

    def place(value: Tensor | float) -> Tensor:
        tensor = torch.as_tensor(value, dtype=hardware.dtype if isinstance(value, float) else None)
        dtype = hardware.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(hardware.device, dtype)

    def lay_out(tensor: Tensor) -> Tensor:
        # The order in memory can change low bits, and a checkpoint does not keep it.
        return from_rows(as_rows(place(tensor)).contiguous(), tensor.shape[1:])

    return {k: v.map(lay_out) if isinstance(v, Vector) else place(v) for k, v in state.items()}
