"""Let convolutions and norms take over the pool and the ReLU that follow them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from hpcfl.stacking import operations
from hpcfl.stacking.kernels import pooling
from hpcfl.stacking.kernels.choice import Kernel, choose_kernel
from hpcfl.stacking.layers import Conv2d, Fusing, Norm


@dataclass
class Step:
    """One operation of a traced module, in its stacked form."""

    node: fx.Node
    function: Callable[..., Tensor]
    args: Any
    kwargs: Any
    is_head: bool = False
    last_uses: tuple[fx.Node, ...] = ()


def fuse(
    steps: list[Step],
    examples: Mapping[fx.Node, Tensor],
    kind: Callable[[fx.Node], Any],
    native: bool,
) -> int:
    """Changes the steps. Returns how many values a sample the native kernels no longer store."""
    by_node, saved = {step.node: step for step in steps}, 0

    def reader(step: Step) -> Step | None:
        """The step that alone reads this one's result."""
        users = list(step.node.users)
        return by_node.get(users[0]) if len(users) == 1 else None

    def followers(step: Step) -> tuple[Step | None, Step | None]:
        """The 2x2 max pool, and the ReLU."""
        pool = reader(step)
        if not (
            pool
            and kind(pool.node) in operations.MAX_POOL
            and pooling.window(*pool.args[1:], **pool.kwargs) == pooling.HALVING
        ):
            pool = None
        relu = reader(pool or step)
        return pool, relu if relu and kind(relu.node) in operations.RELU else None

    def take_over(layer: Fusing, pool: Step | None, relu: Step | None) -> int:
        layer.pooled, layer.rectified = bool(pool), bool(relu)
        taken = [step for step in (pool, relu) if step]
        for step in taken:
            step.function, step.args, step.kwargs = lambda x: x, step.args[:1], {}
        return sum(examples[step.args[0]][0].numel() for step in taken)

    for step in steps:
        if not isinstance(conv := step.function, Conv2d):
            continue
        (pool, relu), after = followers(step), reader(step)
        norm = after.function if after and isinstance(after.function, Norm) else None
        if native:
            shapes = examples[step.args[0]].shape[1:], examples[step.node].shape[1:]
            conv.kernel = choose_kernel(conv.module, *shapes, bool(pool), bool(relu), bool(norm))
        if conv.kernel is not Kernel.SPARSE:
            take_over(conv, pool, None)
        elif after and norm:
            norm.by_planes = True
            saved += take_over(norm, *followers(after))
        else:
            saved += take_over(conv, pool, relu)
    return saved
