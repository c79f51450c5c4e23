"""Attention's CUDA backend, for sequences so short that launches cost more than arithmetic."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.cuda import Kernel, Variant, gpu_of, is_aligned
from halfstep.models.ops import attention_torch
from halfstep.models.ops.attention_kernels import BoundKernels
from halfstep.models.ops.attention_operands import AttentionOperands

_OPERANDS = (
    "const Element* q; const Element* kv; const float* bias; "
    "const i64* spans; const i64* key_spans; const i64* positions; const i64* buckets; "
    "const u64* seed"
)
_GRADIENTS = "const Element* grad; Element* grad_q; Element* grad_kv; float* grad_bias"
_SETTINGS = (
    "int heads; int kv_heads; int head_size; int q_width; int kv_width; int bias_width; "
    "int term_rows; float scale; int before; int after; int keep_threshold; float keep_scale; "
    "int aligned"
)

FORWARD = Kernel(
    "models/attention_forward.cu",
    "attention_forward",
    f"{_OPERANDS}; Element* output; float* log_sums; {_SETTINGS}",
)
BACKWARD = Kernel(
    "models/attention_backward.cu",
    "attention_backward",
    f"{_OPERANDS}; const float* log_sums; {_GRADIENTS}; {_SETTINGS}",
)

_TILE_QUERIES = 16
# A sequence's keys and values must fit in shared memory. It may have any number of queries.
_MOST_KEYS = 64
MOST_HEAD_BYTES = 256
_USUAL_HEAD_SIZE = 64


def fits(like: AttentionOperands) -> bool:
    return like.max_keys <= _MOST_KEYS and like.head_size * like.qkv.itemsize <= MOST_HEAD_BYTES


def bind(like: AttentionOperands, aligned: bool = True) -> BoundKernels:
    """The operands must fit. Raises KernelsUnavailableError now, if a launch would."""
    qkv, size = like.qkv, like.head_size
    gpu, sequences, launches = gpu_of(qkv), like.spans.shape[0], []
    variants = _variants(qkv.dtype, size > _USUAL_HEAD_SIZE, like.buckets is not None)
    for variant, heads in zip(variants, (like.heads, like.key_heads), strict=True):
        gpu.load(variant)
        launches += [functools.partial(gpu.launch, variant, sequences * heads)]
    return BoundKernels(like, launches[0], launches[1], aligned and size * qkv.itemsize % 16 == 0)


def forward(operands: AttentionOperands) -> tuple[Tensor, Tensor]:
    if not fits(operands):
        return attention_torch.forward(operands)
    qkv, context = operands[:2]
    return bind(operands, is_aligned(qkv, context)).forward(qkv, operands.seed, context)


def backward(
    operands: AttentionOperands, saved: Any, grad: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None]:
    if not fits(operands):
        return attention_torch.backward(operands, saved, grad, wanted)
    qkv, context = operands[:2]
    kernels = bind(operands, is_aligned(qkv, context, grad))
    return kernels.backward(qkv, operands.seed, saved[0], grad, context, wanted[1])


@functools.cache
def _variants(dtype: torch.dtype, has_wide_heads: bool, is_disentangled: bool) -> list[Variant]:
    size = MOST_HEAD_BYTES // dtype.itemsize if has_wide_heads else _USUAL_HEAD_SIZE
    threads = _TILE_QUERIES * size * dtype.itemsize // 16  # each has 16 bytes of a head
    return [
        kernel.variant(
            threads,
            Element=dtype,
            kMostKeys=_MOST_KEYS,
            kMostHeadSize=size,
            kDisentangled=is_disentangled,
        )
        for kernel in (FORWARD, BACKWARD)
    ]
