"""Products of an input and a weight that are quick to differentiate any number of times.

A product is bilinear, so its forward pass, its input gradient and its weight gradient each have
derivatives made of the other two. Left to itself, PyTorch loops over the groups in the second
derivative of a convolution, and transposes a Linear's weight gradient in memory.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function

from hpcfl.native import matrices

Gradients = tuple[Tensor | None, ...]


class Product(Protocol):
    """Of a `like_` argument, only the shape is read."""

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor: ...
    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor: ...
    def weight_gradient(self, dy: Tensor, x: Tensor, like_w: Tensor) -> Tensor: ...
    def bias_gradient(self, dy: Tensor) -> Tensor: ...


class JointProduct(Protocol):
    """One that finds the gradients of the weight and the bias in the same pass."""

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor: ...
    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor: ...
    def parameter_gradients(self, dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]: ...


def multiply(product: Product | JointProduct, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return _call(_Forward, x, w, bias, product)


def affine(x: Tensor, w: Tensor, bias: Tensor | None, native: bool = False) -> Tensor:
    """[clients, samples, in] -> [clients, samples, out]"""
    pays = native and matrices.pays(x.shape[1], w.shape)
    return multiply(NativeMatrices() if pays else _Matrices(), x, w, bias)


def affine_of_positions(x: Tensor, w: Tensor, bias: Tensor | None, native: bool) -> Tensor:
    """The same under vmap, which takes the native product however many rows there are.

    With a row for each position of a text, it is about as quick as torch's library. It is twice as
    quick on AMD's processors with AVX-512, which that library leaves unused.
    """
    return multiply(_AllNative() if native and x.numel() and w.numel() else _Matrices(), x, w, bias)


def _call(function: Any, *arguments: Any) -> Any:
    """In the last backward pass nothing is recorded, and `apply` would only take time."""
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_Unrecorded(), *arguments)


class _Unrecorded:
    def save_for_backward(self, *tensors: Tensor) -> None:
        pass


class _Matrices:
    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return torch.bmm(x, w.mT) if bias is None else torch.baddbmm(bias[:, None], x, w.mT)

    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor:
        return torch.bmm(dy, w)

    def weight_gradient(self, dy: Tensor, x: Tensor, like_w: Tensor) -> Tensor:
        return torch.bmm(dy.mT, x)

    def bias_gradient(self, dy: Tensor) -> Tensor:
        return dy.sum(1)


class NativeMatrices(_Matrices):
    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return matrices.product(x, w.mT, bias)

    def input_gradient(self, dy: Tensor, w: Tensor, like_x: Tensor) -> Tensor:
        return matrices.product(dy, w)

    def weight_gradient(self, dy: Tensor, x: Tensor, like_w: Tensor) -> Tensor:
        pays = matrices.pays_for_weights(x.shape[1], like_w.shape)
        return (matrices.product if pays else torch.bmm)(dy.mT, x)


class _AllNative(NativeMatrices):
    def weight_gradient(self, dy: Tensor, x: Tensor, like_w: Tensor) -> Tensor:
        return matrices.product(dy.mT, x)


class _Forward(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.product = product
        return product.forward(x, w, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        (x, w), needs = ctx.saved_tensors, ctx.needs_input_grad
        dx = _call(_InputGradient, dy, w, x.detach(), ctx.product) if needs[0] else None
        return dx, *_parameter_gradients(ctx.product, dy, x, w, needs[1], needs[2]), None


class _InputGradient(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, w: Tensor, like_x: Tensor, product: Product) -> Tensor:
        ctx.save_for_backward(dy, w)
        ctx.product = product
        return product.input_gradient(dy, w, like_x)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Gradients:
        (dy, w), needs = ctx.saved_tensors, ctx.needs_input_grad
        ddy = _call(_Forward, ddx, w, None, ctx.product) if needs[0] else None
        return ddy, *_parameter_gradients(ctx.product, dy, ddx, w, needs[1], False), None


def _parameter_gradients(
    product: Any, dy: Tensor, x: Tensor, w: Tensor, of_weight: bool, of_bias: bool
) -> Gradients:
    if hasattr(product, "parameter_gradients") and (of_weight or of_bias):
        dw, db = _call(_JointGradient, dy, x, product)
        return dw if of_weight else None, db if of_bias else None
    return (
        _call(_WeightGradient, dy, x, w.detach(), product) if of_weight else None,
        product.bias_gradient(dy) if of_bias else None,
    )


class _WeightGradient(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, like_w: Tensor, product: Product) -> Tensor:
        ctx.save_for_backward(dy, x)
        ctx.product = product
        return product.weight_gradient(dy, x, like_w)

    @staticmethod
    def backward(ctx: Any, ddw: Tensor) -> Gradients:
        return *_through_parameters(ctx, ddw, None), None, None


class _JointGradient(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, product: JointProduct) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(dy, x)
        ctx.product = product
        return product.parameter_gradients(dy, x)

    @staticmethod
    def backward(ctx: Any, ddw: Tensor, ddb: Tensor) -> Gradients:
        return *_through_parameters(ctx, ddw, ddb), None


def _through_parameters(ctx: Any, ddw: Tensor, ddb: Tensor | None) -> Gradients:
    """From the slopes at the parameters' gradients to those at `dy` and `x`."""
    (dy, x), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _call(_Forward, x, ddw, ddb, ctx.product) if needs[0] else None,
        _call(_InputGradient, dy, ddw, x.detach(), ctx.product) if needs[1] else None,
    )
