"""FFA-LoRA (Sun et al., ICLR 2024): A keeps its random start, so that averaging B is exact."""

from collections.abc import Iterable
from dataclasses import dataclass

from hpcfl import Algorithm, InputError, Setup


@dataclass(frozen=True)
class FFALoRA(Algorithm):
    def check(self, setup: Setup) -> None:
        if not any("lora_B" in name.split(".") for name in setup.names):
            raise InputError("it needs adapters that train; set model.lora, without frozen")

    def frozen_parameters(self, setup: Setup) -> Iterable[str]:
        drawn = {"lora_A", "lora_embedding_B"}  # For an embedding, peft draws B and zeroes A.
        return [name for name in setup.weights if drawn & set(name.split("."))]
