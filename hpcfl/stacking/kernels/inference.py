"""Quicker convolutions and pools for a module that runs as it is, without gradients.

Single calls are replaced, and nothing is traced, so the module need not be one that stacks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from hpcfl.native.convolution import SparseConvolution, can_count
from hpcfl.native.library import DTYPES
from hpcfl.stacking.kernels.pooling import HALVING, window


class NativeInference(TorchFunctionMode):
    @staticmethod
    def suits(module: nn.Module) -> bool:
        """Under any such mode, attention leaves its fast path, which treats padding in another
        way, and a compiled module is compiled again."""
        layers = list(module.modules())
        return any(isinstance(layer, nn.Conv2d) for layer in layers) and not any(
            isinstance(layer, nn.MultiheadAttention)
            or hasattr(layer, "_orig_mod")
            or layer._compiled_call_impl
            for layer in layers
        )

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, quicker = kwargs or {}, _QUICKER.get(function)
        if (
            quicker
            and args
            and not torch.compiler.is_compiling()
            and _is_plain(args[0])
            and not torch.is_grad_enabled()
        ):
            result = quicker(*args, **kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)


def _is_plain(x: Any) -> bool:
    """Ordinary images or filters. Row-major, since a result takes its input's layout."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and x.layout == torch.strided
        and x.dtype in DTYPES
        and x.ndim == 4
        and x.numel() > 0
        and x.stride() == (*(x.shape[axis:].numel() for axis in (1, 2, 3)), 1)
        and not torch._C._are_functorch_transforms_active()
        and not torch.is_autocast_enabled("cpu")
    )


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """None leaves it to torch, which is as quick with many channels, and words any error."""
    padding = _pair(padding)
    if not (
        _is_plain(weight)
        and x.shape[1] == weight.shape[1] <= 32
        and x.dtype == weight.dtype == (weight if bias is None else bias).dtype
        and (_pair(stride), _pair(dilation), groups) == ((1, 1), (1, 1), 1)
        and [type(side) for side in padding] == [int, int]
        and all(
            n + 2 * p >= k and p >= 0
            for n, p, k in zip(x.shape[2:], padding, weight.shape[2:], strict=True)
        )
        and can_count(x.shape[1:], len(weight), padding)
    ):
        return None
    x, weight, bias = x[None], weight[None], None if bias is None else bias[None]
    return SparseConvolution(x, weight, padding, False, False).forward(x, weight, bias)[0]


def _pool(x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """On images that are not channels-last, torch's kernel takes one number at a time."""
    rows, columns = (side // 2 * 2 for side in x.shape[2:])
    if window(*args, **kwargs) != HALVING or not (rows and columns):
        return None
    x = torch.maximum(x[:, :, 0:rows:2], x[:, :, 1:rows:2])
    return torch.maximum(x[..., 0:columns:2], x[..., 1:columns:2])


_QUICKER: dict[Any, Any] = {F.conv2d: _convolve, F.max_pool2d: _pool}
