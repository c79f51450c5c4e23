"""The CUDA backend: launch plans for ``csrc/normalization``."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.cuda import Constant, Kernel, Variant, gpu_of, is_aligned
from halfstep.core.dropout import keep_rule
from halfstep.normalization._operands import (
    Gradients,
    Operands,
    empty_gradients,
    empty_output,
    empty_outputs,
)

_SOURCE_FIELDS = "const Input* input; const Residual* residual; const Weight* weight"

FORWARD = Kernel(
    "normalization/forward.cu",
    "norm_forward",
    f"{_SOURCE_FIELDS}; const Bias* bias; const u64* seed; Output* output; float* stats",
    "i64 rows; float eps; int keep_threshold; float keep_scale",
)
BACKWARD = Kernel(
    "normalization/backward.cu",
    "norm_backward",
    f"{_SOURCE_FIELDS}; const u64* seed; const float* stats; const Output* grad_output",
    "Input* grad_input; Residual* grad_residual; float* weight_partial; float* bias_partial",
    "i64 rows; int keep_threshold; float keep_scale",
)
WEIGHT_GRAD = Kernel(
    "normalization/weight_grad.cu",
    "norm_weight_grad",
    "const float* weight_partial; const float* bias_partial; Weight* grad_weight; Bias* grad_bias",
    "i64 width; int partials; int weight_blocks",
)

# A slot is one vector of a row, kept in a thread's registers. These map elements per vector to the
# most slots a thread has: normally, and in the largest block (128 registers a thread). Backward has
# fewer, as it also holds the gradient and two column sums. Wider rows are read more than once.
_FORWARD_SLOTS = {8: (4, 8), 4: (8, 16), 1: (8, 16)}
_BACKWARD_SLOTS = {8: (3, 2), 4: (3, 3), 1: (8, 8)}
_MOST_THREADS = 512
# Small blocks pack an SM best, but each backward block costs a row of partial sums.
_FORWARD_THREADS = 128
_BACKWARD_THREADS = 256
# Backward on 16-bit rows of the usual widths has one slot a thread, which fits in 64 registers. One
# such block fills an SM's registers, and leaves the fewest partial sums.
_WARP, _FULL_BLOCK = 32, 1024
_WEIGHT_GRAD_THREADS = 256
_WEIGHT_GRAD_COLUMNS = 32

# The dtypes of input, residual, weight and bias, then: width, aligned, dropout, centered.
_Dtype = torch.dtype | None
_Signature = tuple[torch.dtype, _Dtype, _Dtype, _Dtype, int, bool, bool, bool]


def forward(operands: Operands) -> tuple[Tensor, Tensor | None]:
    return _launch_forward(operands, *empty_outputs(operands, torch.float32))


def infer(operands: Operands) -> tuple[Tensor, Tensor | None]:
    """Forward with no row statistics: allocating them takes a tenth of a small call's time."""
    return _launch_forward(operands, empty_output(operands))


def _launch_forward(
    operands: Operands, output: Tensor, stats: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    input, residual, weight, bias, seed, _, eps, p, _ = operands
    variant, block_rows = _plan_forward(_signature(operands, bias))
    rows = operands.rows
    tensors = (input, residual, weight, bias, seed, output, stats)
    gpu_of(input).launch(variant, -(-rows // block_rows), tensors, (rows, eps, *keep_rule(p)))
    return output, stats


def backward(operands: Operands, saved: Any, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
    (stats,) = saved
    input, residual, weight, _, seed, width, _, p, _ = operands
    result = empty_gradients(operands, wanted)
    weight_grad, bias_grad = result.weight is not None, result.bias is not None
    variant, block_rows, summing = _plan_backward(
        _signature(operands, grad), result.own_residual is not None, weight_grad, bias_grad
    )
    gpu, rows = gpu_of(input), operands.rows
    blocks = min(-(-rows // block_rows), gpu.load(variant).resident_blocks)
    partials = [stats.new_empty(blocks, width) if on else None for on in (weight_grad, bias_grad)]
    read = (input, residual, weight, seed, stats, grad)
    written = (result.input, result.own_residual, *partials)
    gpu.launch(variant, blocks, read + written, (rows, *keep_rule(p)))
    column_blocks = -(-width // _WEIGHT_GRAD_COLUMNS)
    tensors, scalars = (*partials, *result[2:]), (width, blocks, column_blocks * weight_grad)
    gpu.launch(summing, column_blocks * (weight_grad + bias_grad), tensors, scalars)
    return result


def _signature(operands: Operands, also_read: Tensor | None) -> _Signature:
    input, residual, weight, bias, seed, width, _, _, centered = operands
    return (
        input.dtype,
        None if residual is None else residual.dtype,
        None if weight is None else weight.dtype,
        None if bias is None else bias.dtype,
        width,
        is_aligned(input, residual, weight, also_read),
        seed is not None,
        centered,
    )


@functools.cache
def _plan_forward(signature: _Signature) -> tuple[Variant, int]:
    """The variant, and the rows that one block takes."""
    constants = _constants(signature)
    row_threads, slots = _spread(signature, _FORWARD_SLOTS)
    threads = max(row_threads, _FORWARD_THREADS)
    variant = FORWARD.variant(threads, kRowThreads=row_threads, kSlots=slots, **constants)
    return variant, threads // row_threads


@functools.cache
def _plan_backward(
    signature: _Signature, residual_grad: bool, weight_grad: bool, bias_grad: bool
) -> tuple[Variant, int, Variant]:
    """The variant, the rows that a block takes at once, and the variant that sums its partials."""
    constants = _constants(signature)
    row_threads, slots, threads, blocks = _backward_shape(signature)
    wanted = dict(kResidualGrad=residual_grad, kWeightGrad=weight_grad, kBiasGrad=bias_grad)
    variant = BACKWARD.variant(
        threads, kRowThreads=row_threads, kSlots=slots, kLeastBlocks=blocks, **wanted, **constants
    )
    summing = WEIGHT_GRAD.variant(
        _WEIGHT_GRAD_THREADS,
        kColumnThreads=_WEIGHT_GRAD_COLUMNS // _vector(signature),
        **{name: constants[name] for name in ("Weight", "Bias", "kVector")},
    )
    return variant, threads // row_threads, summing


def _backward_shape(signature: _Signature) -> tuple[int, int, int, int]:
    """A row's threads, their slots, a block's threads, and the blocks that must fit on an SM."""
    vectors = signature[4] // 8
    if _vector(signature) == 8 and _WARP < vectors <= _FULL_BLOCK:
        row_threads = -(-vectors // _WARP) * _WARP
        return row_threads, 1, _FULL_BLOCK // row_threads * row_threads, 1
    row_threads, slots = _spread(signature, _BACKWARD_SLOTS)
    threads = max(row_threads, _BACKWARD_THREADS)
    # Up to 16 values a thread fit in 128 registers, which leaves room for 512 threads.
    return row_threads, slots, threads, 512 // threads if slots * _vector(signature) <= 16 else 1


def _vector(signature: _Signature) -> int:
    """Elements per access: 16 bytes of the narrowest row, if all rows are aligned for that."""
    input, residual, _, _, width, aligned, _, _ = signature
    vector = 16 // min(input.itemsize, (residual or input).itemsize)
    return vector if aligned and width % vector == 0 else 1


def _spread(signature: _Signature, most_slots: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """The fewest threads that hold a row, and the vectors each holds; 0 if it must be streamed."""
    vector = _vector(signature)
    vectors = signature[4] // vector
    usual_slots, largest_block_slots = most_slots[vector]
    if vectors > _MOST_THREADS * largest_block_slots:
        return _MOST_THREADS, 0
    # Under 8 threads, a row's accesses would not fill a cache line.
    needed = max(min(8, vectors), -(-vectors // usual_slots))
    threads = min(_MOST_THREADS, 1 << (needed - 1).bit_length())
    return threads, -(-vectors // threads)


def _constants(signature: _Signature) -> dict[str, Constant]:
    input, residual, weight, bias, width, _, dropout, centered = signature
    return {
        "Input": input,
        "Residual": residual or input,
        "Output": torch.promote_types(input, residual or input),
        "Weight": weight or input,
        "Bias": bias or input,
        "kWidth": width,
        "kVector": _vector(signature),
        "kResidual": residual is not None,
        "kWeight": weight is not None,
        "kBias": bias is not None,
        "kDropout": dropout,
        "kCentered": centered,
    }
