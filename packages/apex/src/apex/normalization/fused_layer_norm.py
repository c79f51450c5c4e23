"""halfstep's norms under Apex's names, argument orders and defaults.

``memory_efficient`` saves the output for backward in place of the input. The gradients are then
only as good as the rounded output, and wrong for a weight of exactly zero.
"""

from typing import Any

import torch
from torch import Tensor

from apex.normalization._passes import (
    FusedLayerNormAffineFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormFunction,
)
from halfstep import normalization
from halfstep.normalization.op import Shape

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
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


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """The output has the weight's dtype."""
    input = _at_least_as_wide(input, weight)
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
    input = _at_least_as_wide(input, weight)
    output = fused_rms_norm_affine(input, weight, normalized_shape, eps, memory_efficient)
    return output.to(weight.dtype)


def _at_least_as_wide(input: Tensor, weight: Tensor) -> Tensor:
    """halfstep's output has the input's dtype, and must not be rounded below the weight's."""
    if not input.is_floating_point():
        return input  # for the norm to refuse
    return input.to(torch.promote_types(input.dtype, weight.dtype))


class _ApexArguments(torch.nn.Module):
    """The constructor of Apex's norms. It stands before a halfstep norm among a class's bases."""

    eps: Any
    memory_efficient = False  # for models that were pickled before Apex had it

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient


class _MixedArguments(_ApexArguments):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        elementwise_affine: bool = True,
    ) -> None:
        if not elementwise_affine:
            raise ValueError(
                f"{type(self).__name__} takes its dtype from the weight, "
                "so it cannot have elementwise_affine=False"
            )
        super().__init__(normalized_shape, eps, True, memory_efficient)


class FusedLayerNorm(_ApexArguments, normalization.FusedLayerNorm):
    """Layer norm on any device. The output has the input's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.memory_efficient:
            return super().forward(input)
        return fused_layer_norm_affine(
            input, self.weight, self.bias, self.normalized_shape, self.eps, True
        )


class FusedRMSNorm(_ApexArguments, normalization.FusedRMSNorm):
    """RMS norm on any device. The output has a 16-bit weight's dtype, otherwise the input's."""

    def forward(self, x: Tensor) -> Tensor:
        # An fp16 T5 keeps its residual stream in fp32, and relies on the norm to narrow it.
        narrows = self.weight is not None and self.weight.itemsize == 2
        norm = mixed_dtype_fused_rms_norm_affine if narrows else fused_rms_norm_affine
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
