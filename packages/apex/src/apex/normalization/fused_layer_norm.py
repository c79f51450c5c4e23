"""halfstep's norms under Apex's names, argument orders and defaults.

``memory_efficient`` saves the output for backward in place of the input. The gradients are then
only as good as the rounded output, and wrong for a weight of exactly zero.

Programs swap these in for torch's norms, so TorchScript and FX get torch's functions.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from apex.normalization import _passes
from apex.normalization._passes import Norm, at_least_as_wide
from halfstep import normalization
from halfstep.normalization.op import Shape


class _NormFunction(torch.autograd.Function):
    """A norm that can save its output, not its input. Subclasses take their tensors first."""

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, weight, bias, mean, invvar = ctx.saved_tensors
        norm = ctx.norm._replace(weight=weight, bias=bias)
        grads = _passes.backward(grad, mean, invvar, saved, norm, ctx.memory_efficient)
        return *grads, None, None, None


def _forward_and_save(ctx: Any, input: Tensor, norm: Norm, memory_efficient: bool) -> Tensor:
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
        norm = Norm(normalized_shape, weight, bias, eps)
        return _forward_and_save(ctx, input, norm, memory_efficient)


class FusedLayerNormFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        norm = Norm(normalized_shape, None, None, eps)
        return _forward_and_save(ctx, input, norm, memory_efficient)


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
        return _forward_and_save(ctx, input, norm, memory_efficient)


class FusedRMSNormFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        norm = Norm(normalized_shape, None, None, eps, centered=False)
        return _forward_and_save(ctx, input, norm, memory_efficient)


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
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
        norm = Norm(normalized_shape, weight, bias, eps, is_mixed=True)
        return _forward_and_save(ctx, input, norm, memory_efficient)


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        norm = Norm(normalized_shape, weight, None, eps, centered=False, is_mixed=True)
        return _forward_and_save(ctx, input, norm, memory_efficient)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    if isinstance(input, Proxy):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    if not memory_efficient:
        return normalization.layer_norm(input, normalized_shape, weight, bias, eps)
    arguments = (input, weight, bias, normalized_shape, eps, True)
    output: Tensor = FusedLayerNormAffineFunction.apply(*arguments)  # type: ignore[no-untyped-call]
    return output


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    if isinstance(input, Proxy):
        return F.rms_norm(input, normalized_shape, weight, eps)
    if not memory_efficient:
        return normalization.rms_norm(input, normalized_shape, weight, eps)
    arguments = (input, weight, normalized_shape, eps, True)
    output: Tensor = FusedRMSNormAffineFunction.apply(*arguments)  # type: ignore[no-untyped-call]
    return output


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_layer_norm_affine(input, None, None, normalized_shape, eps, memory_efficient)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_rms_norm_affine(input, None, normalized_shape, eps, memory_efficient)


def manual_rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float
) -> Tensor:
    """What Apex's FusedRMSNorm computes on a CPU. A 16-bit weight gives the output its dtype."""
    return _rms_norm_for(weight)(input, weight, normalized_shape, eps)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """The output has the weight's dtype."""
    input = at_least_as_wide(input, weight)
    output = fused_layer_norm_affine(input, weight, bias, normalized_shape, eps, memory_efficient)
    return output.to(weight.dtype)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """The output has the weight's dtype."""
    input = at_least_as_wide(input, weight)
    output = fused_rms_norm_affine(input, weight, normalized_shape, eps, memory_efficient)
    return output.to(weight.dtype)


class _ApexArguments(torch.nn.Module):
    """The constructor of Apex's norms. It goes before a halfstep norm among a class's bases."""

    eps: Any
    memory_efficient = False  # for models that were pickled before Apex had it

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        **torch_options: Any,  # such as device and dtype
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, **torch_options)
        self.memory_efficient = memory_efficient


class _MixedArguments(_ApexArguments):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        elementwise_affine: bool = True,
        **torch_options: Any,
    ) -> None:
        if not elementwise_affine:
            raise ValueError(
                f"{type(self).__name__} takes its dtype from the weight, "
                "so it cannot have elementwise_affine=False"
            )
        super().__init__(normalized_shape, eps, True, memory_efficient, **torch_options)


class FusedLayerNorm(_ApexArguments, normalization.FusedLayerNorm):
    """Layer norm on any device. The output has the input's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        return self._fused(input)

    @torch.jit.unused
    def _fused(self, input: Tensor) -> Tensor:
        if not (self.memory_efficient or isinstance(input, Proxy)):
            return super().forward(input)
        return fused_layer_norm_affine(
            input, self.weight, self.bias, self.normalized_shape, self.eps, True
        )


class FusedRMSNorm(_ApexArguments, normalization.FusedRMSNorm):
    """RMS norm on any device. The output has a 16-bit weight's dtype, otherwise the input's."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        return self._fused(x)

    @torch.jit.unused
    def _fused(self, x: Tensor) -> Tensor:
        norm = _rms_norm_for(self.weight)
        return norm(x, self.weight, self.normalized_shape, self.eps, self.memory_efficient)


class MixedFusedLayerNorm(_MixedArguments, FusedLayerNorm):
    """Layer norm whose output has the weight's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return mixed_dtype_fused_layer_norm_affine(
            input, self.weight, self.bias, self.normalized_shape, self.eps, self.memory_efficient
        )


class MixedFusedRMSNorm(_MixedArguments, FusedRMSNorm):
    """RMS norm whose output has the weight's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        return mixed_dtype_fused_rms_norm_affine(
            x, self.weight, self.normalized_shape, self.eps, self.memory_efficient
        )


def _rms_norm_for(weight: Tensor | None) -> Callable[..., Tensor]:
    """Choose the function. A 16-bit weight casts the output, as T5's fp32 residuals need."""
    narrows = isinstance(weight, Tensor) and weight.itemsize == 2
    return mixed_dtype_fused_rms_norm_affine if narrows else fused_rms_norm_affine
