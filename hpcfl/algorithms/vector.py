"""A model's parameters as one vector for each client."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


class Vector(Mapping[str, Tensor]):
    """Named tensors, each `[clients, ...]`, that add, scale and measure like a single vector.

    A vector that all clients share has a client axis of length 1. The other operand may be a
    vector, a number, or a `[clients]` tensor with a number for each client.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = dict(tensors)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(tensor.shape[1:].numel() for tensor in self._tensors.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> Vector:
        return Vector({name: function(tensor) for name, tensor in self._tensors.items()})

    def only(self, names: Iterable[str]) -> Vector:
        """The part with these names. Names that the vector lacks are passed over."""
        return Vector({name: self._tensors[name] for name in names if name in self._tensors})

    def zeros(self) -> Vector:
        return self.map(torch.zeros_like)

    def squared_norm(self) -> Tensor:
        """[clients]"""
        squares = [t.square().reshape(len(t), -1).sum(1) for t in self._tensors.values()]
        return torch.stack(squares).sum(0) if squares else torch.zeros(())

    def norm(self) -> Tensor:
        """[clients]. At a zero vector its derivative is zero, where a plain root's is infinite."""
        squares = self.squared_norm()
        zero = squares == 0
        return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)

    def flat(self) -> Tensor:
        """A copy as [clients, size]."""
        return torch.cat([t.reshape(len(t), -1) for t in self._tensors.values()], dim=1)

    def like(self, flat: Tensor) -> Vector:
        """The inverse of `flat`: a vector with this one's names and shapes."""
        shapes = {name: tensor.shape[1:] for name, tensor in self._tensors.items()}
        pieces = flat.split([shape.numel() for shape in shapes.values()], dim=1)
        return Vector(
            {
                name: piece.reshape(len(flat), *shape)
                for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
            }
        )

    def __add__(self, other: Operand) -> Vector:
        return self._apply(operator.add, other)

    def __sub__(self, other: Operand) -> Vector:
        return self._apply(operator.sub, other)

    def __rsub__(self, other: Operand) -> Vector:
        return -self + other

    def __mul__(self, other: Operand) -> Vector:
        return self._apply(operator.mul, other)

    def __truediv__(self, other: Operand) -> Vector:
        return self._apply(operator.truediv, other)

    def __neg__(self) -> Vector:
        return self.map(torch.neg)

    __radd__ = __add__
    __rmul__ = __mul__

    def _apply(self, operation: Callable[[Tensor, Any], Tensor], other: Operand) -> Vector:
        if isinstance(other, Vector):
            if other._tensors.keys() != self._tensors.keys():
                odd = sorted(other._tensors.keys() ^ self._tensors.keys())
                raise ValueError(f"only one of the vectors has {odd}; narrow it with .only(names)")
            return Vector({name: operation(t, other[name]) for name, t in self._tensors.items()})
        if isinstance(other, Tensor) and other.ndim > 0:
            if other.ndim > 1:
                raise ValueError(f"expected one number a client, got shape {tuple(other.shape)}")
            return self.map(lambda t: operation(t, other.view(-1, *[1] * (t.ndim - 1))))
        return self.map(lambda tensor: operation(tensor, other))


Operand = Vector | Tensor | float
