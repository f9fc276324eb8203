"""What the `[model]` table stands for: a function that builds the module, and what is added."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from hpcfl.keys import key
from hpcfl.models.hub import folder_of
from hpcfl.models.hub_modules import HubModel
from hpcfl.models.lora import LoraOptions, add_adapters
from hpcfl.models.network import Network
from hpcfl.models.seeding import seeded


@dataclass(frozen=True)
class Builder:
    build: Callable[..., nn.Module]
    options: Mapping[str, Any]
    """Its own, with their defaults."""
    lora: LoraOptions | None
    saves_frozen: bool

    def __call__(self, shape: Any, classes: int) -> nn.Module:
        """The module without adapters."""
        if self.hub:
            return self.hub.build(shape, classes, frozen=self.lora is not None)
        return self.build(shape, classes, **self.options)

    @property
    def hub(self) -> HubModel | None:
        return self.build if isinstance(self.build, HubModel) else None

    @property
    def packages(self) -> list[str]:
        """The extras whose versions its results depend on."""
        return [name for name, used in (("transformers", self.hub), ("peft", self.lora)) if used]

    def at(self, commit: str | None) -> "Builder":
        """With the files of a hub's model at hand, from this commit if there is one."""
        if self.hub is None:
            return self
        return replace(self, build=HubModel(self.hub.name, folder_of(self.hub.name, commit)))

    def adapt(self, plain: Network, seed: int) -> Network:
        """Add the adapters to its module. The result takes the network's place."""
        if self.lora is None:
            return plain
        with seeded(key(seed, "adapters")):
            add_adapters(plain, self.lora, self.hub is not None)
        plain.train()
        return Network(
            lambda *_: plain.module, plain.inputs, plain.outputs, plain.head_name, seed, plain.dtype
        )
