"""FedSA-LoRA (Guo et al., ICLR 2025): only A is shared. Each client keeps its B and classifier."""

from collections.abc import Iterable
from dataclasses import dataclass

from hpcfl import Algorithm, InputError, Setup


@dataclass(frozen=True)
class FedSALoRA(Algorithm):
    def check(self, setup: Setup) -> None:
        if not any("lora_A" in name.split(".") for name in setup.names):
            raise InputError("it needs adapters that train; set model.lora, without frozen")

    def personal(self, setup: Setup) -> Iterable[str]:
        return [name for name in setup.names if "lora_A" not in name.split(".")]
