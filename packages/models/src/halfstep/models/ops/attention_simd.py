"""Attention's SIMD backend: calls into ``csrc/models/simd/attention.cpp``."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from halfstep.models.ops import LIBRARY
from halfstep.models.ops.attention_kernels import BoundKernels
from halfstep.models.ops.attention_operands import AttentionOperands


def bind(like: AttentionOperands) -> BoundKernels:
    """Raises KernelsUnavailableError now, if a call would."""
    LIBRARY.load()
    return BoundKernels(
        like,
        lambda tensors, scalars: LIBRARY.call("attention_forward", *tensors, *scalars),
        lambda tensors, scalars: LIBRARY.call("attention_backward", *tensors, *scalars),
    )


def forward(operands: AttentionOperands) -> tuple[Tensor, Tensor]:
    return bind(operands).forward(operands.qkv, operands.seed, operands.context)


def backward(
    operands: AttentionOperands, saved: Any, grad: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None]:
    qkv, context = operands[:2]
    return bind(operands).backward(qkv, operands.seed, saved[0], grad, context, wanted[1])
