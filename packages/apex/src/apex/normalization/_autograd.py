"""Apex's autograd Functions, which can save the output for backward in place of the input."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex.normalization import _passes
from apex.normalization._passes import Norm
from halfstep.normalization.op import Shape


class _NormFunction(torch.autograd.Function):
    """The leading arguments of each subclass are its tensors: input, then weight, then bias."""

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, weight, bias, mean, invvar = ctx.saved_tensors
        norm = ctx.norm._replace(weight=weight, bias=bias)
        grads = _passes.backward(grad, mean, invvar, saved, norm, ctx.memory_efficient)
        return *grads, None, None, None


def _forward(ctx: Any, input: Tensor, norm: Norm, memory_efficient: bool) -> Tensor:
    output, mean, invvar = _passes.forward(input, norm)
    saved = output if memory_efficient else input
    ctx.save_for_backward(saved, norm.weight, norm.bias, mean, invvar)
    ctx.norm, ctx.memory_efficient = norm._replace(weight=None, bias=None), memory_efficient
    return output


class FusedLayerNormAffineFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, Norm(normalized_shape, weight, bias, eps), memory_efficient)


class FusedLayerNormFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _forward(ctx, input, Norm(normalized_shape, None, None, eps), memory_efficient)


class FusedRMSNormAffineFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        norm = Norm(normalized_shape, weight, None, eps, centered=False)
        return _forward(ctx, input, norm, memory_efficient)


class FusedRMSNormFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        norm = Norm(normalized_shape, None, None, eps, centered=False)
        return _forward(ctx, input, norm, memory_efficient)
