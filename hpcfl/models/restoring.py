"""Try a module out, and leave no trace on it."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from hpcfl.models.seeding import seeded

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@contextmanager
def restoring_attributes(module: nn.Module) -> Iterator[None]:
    """Undo what forward notes in attributes other than parameters and buffers."""
    saved = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
    built_in = vars(nn.Module())
    try:
        for attributes, _ in saved:
            for name in attributes.keys() - built_in:
                value = attributes[name]
                if isinstance(value, Tensor):
                    attributes[name] = value.clone()
                elif isinstance(value, list | dict | set | deque | np.ndarray):
                    attributes[name] = copy.copy(value)
        yield
    finally:
        for attributes, own in saved:
            attributes.clear()
            attributes.update(own)


@contextmanager
def undisturbed(module: nn.Module, device: torch.device | None = None) -> Iterator[None]:
    """Undo what forward does to modes, attributes, buffers, trainable weights and generators.

    Frozen weights are not copied, since they may be gigabytes.
    """
    with ExitStack() as undo:
        undo.enter_context(seeded(0, device))
        undo.enter_context(restoring_attributes(module))
        for layer in module.modules():
            attributes = vars(layer)
            for name, value in attributes.items():
                if name in ("_parameters", "_buffers", "_modules") and isinstance(value, dict):
                    undo.callback(value.update, dict(value))
                    undo.callback(value.clear)
                elif type(value) in _GENERATORS:
                    attributes[name] = copy.deepcopy(value)
        for tensor in (*module.buffers(), *(p for p in module.parameters() if p.requires_grad)):
            undo.callback(setattr, tensor, "data", tensor.data)
            undo.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
            tensor.data = tensor.data.clone()
        yield
