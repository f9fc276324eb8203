"""A model cut off at one of its layers, whose output is then a row of features for each sample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hpcfl.data.inputs import LENGTH
from hpcfl.errors import InputError
from hpcfl.models.calling import from_lengths, further_parameters
from hpcfl.models.members import first_floats
from hpcfl.models.network import Network
from hpcfl.models.restoring import undisturbed
from hpcfl.options import suggest

CUT_HEAD = "cut_head"
"""The name of the new head in a file of fine-tuned weights."""


@dataclass(frozen=True)
class Cut:
    layer: str
    """As `named_modules` has it."""
    positions: int | None = None
    """The axis of the layer's output that runs along a text. It is averaged over the tokens."""

    @classmethod
    @torch.no_grad()
    def of(cls, network: Network, layer: str, device: torch.device) -> "Cut":
        module, inputs = network.module, network.inputs
        names = [name for name, _ in module.named_modules(remove_duplicate=False) if name]
        if layer not in names:
            raise InputError(f"finetune.layer: the model has no {layer!r}; {suggest(layer, names)}")

        def shape(count: int, width: int | None) -> torch.Size:
            with undisturbed(module, device):
                samples = {k: v.to(device) for k, v in network.examples(count, width).items()}
                further = network.calling.further(samples)
                return cls(layer).output(module.eval(), samples["x"], further).shape

        width = inputs.shape[0] if inputs.ragged else None
        widths = (width, 1 if inputs.ragged and inputs.trims else width)
        one, other = shape(2, widths[0]), shape(3, widths[1])
        varying = [k for k in range(1, len(one)) if one[k : k + 1] != other[k : k + 1]]
        if not inputs.trims and len(one) == 3:  # All texts are padded alike, so only a size tells.
            varying = [axis for axis in (1, 2) if one[axis] == width]
        if not varying:
            return cls(layer)
        if len(varying) == 1 and one[varying[0]] == width:
            return cls(layer, varying[0])
        raise InputError(
            f"finetune.layer: {layer} gives the shape {tuple(one[1:])} for a text of {width} "
            "tokens, in which no one axis has a place for each token; name another layer"
        )

    def features(self, network: Network, samples: Mapping[str, Tensor]) -> Tensor:
        """[samples, features]"""
        output = self.output(network.module, samples["x"], network.calling.further(samples))
        return self.rows(output, lambda: ~from_lengths("padding_mask", samples))

    def output(self, module: nn.Module, x: Tensor, further: Mapping[str, Any]) -> Tensor:
        """The layer's, in a call of the module. Of several tensors, it is the first."""
        seen: list[Tensor | None] = []

        def keep(_: nn.Module, __: Any, result: Any) -> None:
            found = first_floats(result)
            if found is not None and found.is_nested:  # torch's encoder leaves out the padding.
                found = found.to_padded_tensor(0, (*x.shape[:2], *found[0].shape[1:]))
            seen.append(found if found is None else found.clone())  # A ReLU may work in place.

        with module.get_submodule(self.layer).register_forward_hook(keep):
            module(x, **further)
        if len(seen) != 1:
            raise InputError(
                f"finetune.layer: {self.layer} runs {len(seen)} times in a pass of the model; "
                "name a layer that runs once"
            )
        if (output := seen[0]) is None or output.shape[:1] != x.shape[:1]:
            got = "no features" if output is None else f"the shape {tuple(output.shape)}"
            raise InputError(
                f"finetune.layer: for {len(x)} samples, {self.layer} gives {got}; name a layer "
                "whose output has the samples as its first axis"
            )
        return output

    def rows(self, output: Tensor, tokens: Callable[[], Tensor]) -> Tensor:
        """[samples, features]. `tokens` gives [samples, positions], and false at the padding."""
        if self.positions is None:
            return output.reshape(len(output), -1)
        real = tokens()
        output = output.movedim(self.positions, 1).reshape(*real.shape, -1)
        return output.where(real[..., None], 0).sum(1) / real.sum(1, True).clamp(min=1)


class CutModel(nn.Module):
    """A new head on a layer of `body`. It takes the arguments that `body` takes."""

    def __init__(self, body: nn.Module, cut: Cut, head: nn.Module, padding: int | None) -> None:
        super().__init__()
        self.body, self.head, self._cut, self._padding = body, head, cut, padding

    def forward(self, *args: Any, **further: Any) -> Tensor:
        names = [parameter.name for parameter in further_parameters(self.body)]
        x, *rest = args or [further.pop(next(k for k in further if k not in names))]
        further |= dict(zip(names[: len(rest)], rest, strict=True))
        output = self._cut.output(self.body, x, further)
        return self.head(self._cut.rows(output, lambda: self._real(x, further)))

    def _real(self, x: Tensor, further: Mapping[str, Any]) -> Tensor:
        given = {name: value for name, value in further.items() if value is not None}
        if "attention_mask" in given:
            return given["attention_mask"].bool()
        if "padding_mask" in given:
            return ~given["padding_mask"]
        if (lengths := given.get("lengths", given.get(LENGTH))) is None:
            return x != self._padding  # type: ignore[return-value]
        return ~from_lengths("padding_mask", {"x": x, LENGTH: lengths})
