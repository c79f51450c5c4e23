"""The SIMD backend: calls into ``csrc/normalization/simd``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.dropout import keep_rule
from halfstep.core.simd import Library
from halfstep.normalization._operands import Gradients, Operands, empty_gradients, empty_outputs

LIBRARY = Library("normalization")

_ELEMENTS_PER_PART = 1 << 14  # fewer take less time than waking a thread does


def forward(operands: Operands) -> tuple[Tensor, Tensor]:
    width, eps, p, centered = operands[5:]
    output, stats = empty_outputs(operands, torch.float32)
    settings = (width, _parts(operands), eps, *keep_rule(p), centered)
    LIBRARY.call("forward", *operands[:5], output, stats, *settings)
    return output, stats


infer = forward


def backward(operands: Operands, saved: Any, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
    (stats,) = saved
    input, residual, weight, _, seed, width, _, p, centered = operands
    result = empty_gradients(operands, wanted)
    parts = _parts(operands)
    partials = [None if sums is None else stats.new_empty(parts, width) for sums in result[2:]]
    read = (input, residual, weight, seed, stats, grad)
    written = (result.input, result.own_residual, *partials)
    LIBRARY.call("backward", *read, *written, width, parts, *keep_rule(p), centered)
    for partial, sums in zip(partials, result[2:], strict=True):
        if sums is not None:
            LIBRARY.call("weight_grad", partial, sums)
    return result


def _parts(operands: Operands) -> int:
    """How many threads share the rows. Each sums its own part of the weight's gradient."""
    elements = operands.input.numel()
    worthwhile = elements // _ELEMENTS_PER_PART or 1
    return min(torch.get_num_threads(), elements // operands.width, worthwhile)
