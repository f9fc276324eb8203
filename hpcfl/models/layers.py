"""Layers that `build` has set up in a way which needs care: sparse ones, and frozen BatchNorm."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm


def make_gradients_dense(module: nn.Module) -> None:
    """The values are the same, and the optimisers and the sums take only dense ones."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False


def norms_in_eval_mode(module: nn.Module) -> tuple[list[str], list[str]]:
    """The names of those BatchNorm layers that are meant to keep their statistics, and the rest.

    Loaders leave a whole model or backbone in eval mode, so that alone freezes nothing. A layer is
    frozen if it was singled out for eval mode, or is part of a backbone that is frozen too.
    """
    frozen, others = [], []
    for name, layer in module.named_modules():
        if isinstance(layer, BatchNorm) and not layer.training and layer.running_mean is not None:
            around = module.get_submodule(name.rpartition(".")[0])
            parameters = list(layer.parameters()) or list(around.parameters())
            if around.training or (
                module.training and not any(p.requires_grad for p in parameters)
            ):
                frozen.append(name)
            else:
                others.append(name)
    return frozen, others
