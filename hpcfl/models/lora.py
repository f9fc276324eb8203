"""LoRA (Hu et al., ICLR 2022) through peft: a frozen weight W acts as W + (alpha / rank) B A.

The adapters go into the module itself, so its class, its forward and its head stay as they are.
"""

import functools
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn

from hpcfl.data.dataset import some
from hpcfl.errors import InputError
from hpcfl.models.network import Network
from hpcfl.options import Count, Options, Positive, suggest

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class LoraOptions(Options):
    rank: Count = 8
    alpha: Positive | None = None
    """By default the rank, so that B A is added as it is."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """Names of layers, or the ends of such names."""
    frozen: bool = False
    """Leave the adapters at zero, to see what the head achieves alone."""


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def add_adapters(network: Network, options: LoraOptions, from_hub: bool) -> None:
    """Freeze all but the head, and draw the adapters. A hub's model comes with its base frozen."""
    import peft

    module = network.module
    if hasattr(module, "peft_config"):
        raise InputError("model.lora: the model has adapters already; remove those or the option")
    if not from_hub:
        module.requires_grad_(False)
        if network.head_name is not None:
            uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
            for parameter in network.head.parameters():
                parameter.requires_grad_(uses[id(parameter)] == 1)  # A tied one is the base's too.
    _use_every_layer(module)
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    targets = _targets(network, options.targets, from_hub)
    whole = _layers_saved_whole(module, trained, from_hub)
    alpha: Any = options.alpha or options.rank
    config = peft.LoraConfig(r=options.rank, lora_alpha=alpha, target_modules=targets)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft then sets it as it must be.
        peft.inject_adapter_in_model(config, module)
    # Only now, or peft would keep a second copy of the head inside a wrapper.
    config.modules_to_save = whole or None
    if from_hub and not network.inputs.images:
        config.task_type = "CAUSAL_LM" if network.inputs.dense else "SEQ_CLS"
    ours = {id(parameter) for parameter in trained.values()}
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(id(parameter) in ours or (is_adapter(name) and not options.frozen))
    for layer in _frozen_norms(network):
        vars(layer)["train"] = functools.partial(_stay_in_eval, layer)


def share_constant_buffers(network: Network, from_hub: bool) -> None:
    """Make them frozen parameters, which a rank has once, and which are never sent or saved.

    In a user's module only frozen BatchNorm's are known to be constant.
    """
    trained_norms = set(network.batch_norms()) - set(_frozen_norms(network))
    for layer in network.module.modules() if from_hub else _frozen_norms(network):
        # Such rotary embeddings replace their buffers when a text is long.
        adapts = re.search("dynamic|longrope", str(getattr(layer, "rope_type", "")))
        if layer not in trained_norms and not adapts:
            for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
                delattr(layer, name)
                layer.register_parameter(name, nn.Parameter(buffer, requires_grad=False))


def merge_adapters(module: nn.Module) -> None:
    """Add them to the base's weights, and put the plain layers back."""
    layers = module.named_modules(remove_duplicate=False)
    adapted: list[tuple[str, Any]] = [(k, v) for k, v in layers if hasattr(v, "lora_A")]
    for name, layer in adapted:
        if not layer.merged:
            layer.merge()
        parent, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(parent), attribute, layer.get_base_layer())


def describe(module: nn.Module) -> str:
    """For the log, since the default targets depend on the versions of peft and transformers."""
    names = [name for name, layer in module.named_modules() if hasattr(layer, "lora_A")]
    return f"LoRA adapts {len(names)} layer(s): {some(_ends(names))}"


def adapter_config(module: Any) -> dict[str, Any]:
    """As peft saves it."""
    table = module.peft_config["default"].to_dict() | {"inference_mode": True}
    return json.loads(json.dumps(table, default=sorted))


def _targets(network: Network, asked: list[str] | None, from_hub: bool) -> list[str] | str:
    """What makes peft adapt exactly the layers that were asked for, and that can be adapted."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL

    module: Any = network.module
    usable = _usable_layers(network)
    if not usable:
        raise InputError(
            "model.lora: the model calls no Linear layer or convolution but its head, so there is "
            "nothing to adapt; remove the option"
        )
    ends = _ends(usable)
    for target in asked or ():
        if not _matching([target], usable):
            exists = _matching([target], dict(module.named_modules()))
            fault = "cannot be adapted" if exists else "matches no layer"
            raise InputError(
                f"model.lora.targets: {target!r} {fault}. A target is a Linear layer or an "
                f"ungrouped convolution that the model calls, and not the head; "
                f"{suggest(target, ends)}"
            )
    usual = USUAL.get(module.config.model_type, []) if from_hub else []
    targets = asked or [target for target in usual if _matching([target], usable)] or ends
    chosen = _matching(targets, usable)
    exact = chosen == _matching(targets, dict(module.named_modules()))
    return targets if exact else "|".join(map(re.escape, chosen))


@torch.no_grad()
def _usable_layers(network: Network) -> list[str]:
    """An adapter does nothing for a layer whose weight is only read, as attention's may be."""
    layers = {
        name: layer
        for name, layer in network.module.named_modules()
        if (isinstance(layer, _LAYERS) or type(layer).__name__ == "Conv1D")
        and getattr(layer, "groups", 1) == 1
        and name not in ("", network.head_name)
        and not any(parameter.requires_grad for parameter in layer.parameters())
    }
    called = set()
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(lambda own, *_: called.add(own)))
        network(network.examples(2))
    return [name for name, layer in layers.items() if layer in called]


def _layers_saved_whole(module: nn.Module, trained: Iterable[str], from_hub: bool) -> list[str]:
    """Without those that peft would take for other layers too. It still loads their weights."""
    owners = {name.rpartition(".")[0] for name in trained} - {""}
    if from_hub:  # peft wraps a classifier as a whole.
        owners = {re.sub(r"^classifier\..*", "classifier", name) for name in owners}
    names = dict(module.named_modules(remove_duplicate=False))
    return sorted(name for name in owners if _matching([name], names) == [name])


def _ends(names: Iterable[str]) -> list[str]:
    return sorted({re.sub(r".*\.(?=\D)", "", name) for name in names})


def _matching(targets: list[str], names: Iterable[str]) -> list[str]:
    """By peft's rule."""
    return [name for name in names if any(f".{name}".endswith(f".{end}") for end in targets)]


def _use_every_layer(module: nn.Module) -> None:
    """In evaluation, torch's encoder has a fused path that reads the weights past the adapters."""
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0
        elif isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False


def _frozen_norms(network: Network) -> list[nn.Module]:
    return [n for n in network.batch_norms() if not any(p.requires_grad for p in n.parameters())]


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(layer, False)
