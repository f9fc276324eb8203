"""What a model's `build` function is told about its samples."""

from collections.abc import Iterable
from typing import Self


class SampleShape(tuple[int, ...]):
    """The shape of one sample's `x`. It is a tuple, with some more facts as attributes."""

    vocabulary: int | None
    """The number of different tokens, or None unless `x` holds tokens."""
    padding: int | None
    """The token after the end of a text, or None if all samples have one length."""
    dense: bool
    """Whether the task needs an output for each position or pixel."""

    def __new__(
        cls,
        sides: Iterable[int],
        vocabulary: int | None = None,
        padding: int | None = None,
        dense: bool = False,
    ) -> Self:
        shape = super().__new__(cls, sides)
        shape.vocabulary, shape.padding, shape.dense = vocabulary, padding, dense
        return shape
