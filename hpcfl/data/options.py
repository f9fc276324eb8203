"""The options of `[source]`, `[target]` and `[input]`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from hpcfl.errors import InputError
from hpcfl.options import Auto, BelowOne, Count, Options, Positive, Role, Share, Whole, suggest

Domain = str | int | float


class DataOptions(Options):
    dataset: str
    """A named set, or the path of a file, folder or archive."""
    root: Annotated[str | None, Role.PATH | Role.INCIDENTAL] = None
    """The folder with a named set's files or archive. Without it, the set is downloaded."""
    photos: Annotated[str | None, Role.PATH] = None
    """For `mnist-m`: BSDS500, as a folder or archive, to blend with the MNIST in `root`."""
    images: bool | Auto = "auto"
    """Whether `x` holds images, which are scaled to 0-1 and fitted to the model's input."""
    layout: Literal["auto", "chw", "hwc"] = "auto"
    """Whether arrays of images have their channels first or last."""
    shape: list[Count] | None = None
    """Give each sample this shape, such as [28, 28] for rows of 784 pixels."""
    label: str | None = None
    """The column or array that holds the labels, where its name is not a usual one."""
    client: str | None = None
    """The column or array that holds each sample's owner."""
    ignore: str | list[str] | None = None
    """Columns or arrays to leave out."""
    decimal: Literal["auto", ".", ","] = "auto"
    """A table's decimal mark."""
    domain: Domain | list[Domain] | None = None
    """Use only this domain, or these."""
    rotations: float | list[float] | None = None
    """Deal the images evenly to these angles, in degrees anticlockwise. Each is a domain."""
    long_tail: Annotated[float, Field(ge=1)] = 1.0
    """Thin the training classes out until the first is this many times the size of the last."""
    label_noise: Share = 0.0
    """The share of the training labels that is changed to another class."""
    test: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share held out for testing, where the data has no test split. By default, 0.2."""
    validation: BelowOne = 0.0
    """The share of the training samples that is held out for validation."""
    drop_unseen: bool = False
    """Drop test and validation samples whose label no training sample has."""


class InputOptions(Options):
    size: Count | None = None
    """Resize images to this height and width. By default, to the source's."""
    channels: Count | None = None
    """1 or 3. By default, the source's."""
    mean: float | list[float] = 0.0
    """Subtracted from images in 0-1: one number, or one for each channel."""
    std: Positive | list[Positive] = 1.0
    """Divides the images after that."""
    crop: Whole = 0
    """In pretraining, shift each image at random by up to this many pixels."""
    flip: bool = False
    """In pretraining, mirror each image with probability one half."""
    tokens: bool = False
    """Pass `x` on as integers, for a model that starts with an embedding."""


def listed(value: Any) -> list[Any]:
    """An option that takes one value or several."""
    return [] if value is None else value if isinstance(value, list) else [value]


def domain_name(domain: Domain) -> str:
    return str(domain).removesuffix(".0") if isinstance(domain, float) else str(domain)


@dataclass(frozen=True)
class Reading:
    """What a reader is asked for, and what it has to tell the user."""

    options: DataOptions
    place: str
    """The table in the config, for messages."""
    categorical: bool = True
    """Whether `y` holds classes."""
    size: int | None = None
    """The side of the model's input. Image files of larger or mixed sizes are resized to it."""
    leave_out: Domain | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def chooses_domains(self) -> bool:
        return self.options.domain is not None or self.leave_out is not None

    def choose(self, domains: list[str]) -> list[str]:
        """Those of the data's domains that belong in the store."""

        def match(given: Domain, option: str) -> str:
            name = domain_name(given)
            alike = [d for d in domains if d.casefold() == name.casefold()]
            if name in domains or len(alike) == 1:
                return name if name in domains else alike[0]
            if not domains:
                raise InputError(
                    f"{option}: {self.options.dataset} has no domains; give it a folder for each "
                    f"or a domain column, or set {self.place}.rotations"
                )
            raise InputError(f"{option}: there is no domain {name!r}; {suggest(name, domains)}")

        named = {match(given, f"{self.place}.domain") for given in listed(self.options.domain)}
        left = {match(given, "partition.leave_out") for given in listed(self.leave_out)}
        chosen = sorted((named or set(domains)) - left)
        if domains and not chosen:
            raise InputError("partition.leave_out: no domain is left to train on; remove it")
        return chosen
