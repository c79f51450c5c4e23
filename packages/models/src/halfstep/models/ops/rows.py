"""Moves rows between a padded batch and a packed one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.cuda import Kernel, Variant, gpu_of, is_aligned
from halfstep.core.op import Tensors, define_op
from halfstep.core.tensors import in_memory
from halfstep.models.ops import LIBRARY

__all__ = ["bind_take_rows", "take_rows"]

KERNEL = Kernel(
    "models/take_rows.cu",
    "take_rows",
    "const half* input; const i64* index; half* output; i64 rows; i64 width",
)

_BLOCK_ROWS = 4  # a warp for each


class RowOperands(NamedTuple):
    input: Tensor
    sources: Tensor  # for each row of the output
    inverse: Tensor


def _empty_output(input: Tensor, index: Tensor) -> Tensor:
    return input.new_empty(index.shape[0], input.shape[1])


def _composite(input: Tensor, index: Tensor) -> Tensor:
    with_zeros = F.pad(input, (0, 0, 0, 1))
    return with_zeros.index_select(0, index.remainder(with_zeros.shape[0]))


def _on_torch(input: Tensor, index: Tensor) -> Tensor:
    if index.is_cpu and not (index < 0).any():  # on a GPU, looking for the zero rows would wait
        return input.index_select(0, index)
    return _composite(input, index)


def _on_cuda(input: Tensor, index: Tensor) -> Tensor:
    output = _empty_output(input, index)
    rows, width = index.shape[0], input.shape[1] * input.itemsize // 2  # in 16-bit units
    vector = 8 if width % 8 == 0 and is_aligned(input) else 1
    blocks = -(-rows // _BLOCK_ROWS)
    gpu_of(input).launch(_variant(vector), blocks, (input, index, output), (rows, width))
    return output


@functools.cache
def _variant(vector: int) -> Variant:
    return KERNEL.variant(32 * _BLOCK_ROWS, kVector=vector)


def _on_simd(input: Tensor, index: Tensor) -> Tensor:
    output = _empty_output(input, index)
    LIBRARY.call("take_rows", input, index, output, input.shape[1] * input.itemsize)
    return output


def _forward(backend: Any, operands: RowOperands) -> Tensors:
    return [backend(operands.input, operands.sources)]


def _backward(
    backend: Any, operands: RowOperands, saved: Tensors, grad: Tensor, wanted: Sequence[bool]
) -> Tensors:
    return [backend(in_memory(grad), operands.inverse)]


def _probe(backend: Any, like: RowOperands) -> Tensors:
    input = probe_values(5, 264, seed=0, device=like.input.device, dtype=like.input.dtype)
    return [backend(input, torch.tensor([4, -1, 0, 2], device=input.device))]


TAKE_ROWS = define_op(
    name="take_rows",
    operands=RowOperands,
    differentiable=1,
    backends=Backends("take_rows", torch=_on_torch, cuda=_on_cuda, simd=_on_simd),
    composite=lambda operands: _composite(operands.input, operands.sources),
    empty_outputs=lambda operands: [_empty_output(operands.input, operands.sources)],
    forward=_forward,
    backward=_backward,
    probe=_probe,
)


def take_rows(input: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    """Row ``i`` is ``input[index[i]]``, or zeros if that index is -1. No row is taken twice.

    ``inverse`` says where each row of ``input`` goes, with -1 for those that are left out.
    """
    return TAKE_ROWS(RowOperands(input, index, inverse))


def bind_take_rows(like: Tensor, index: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """``take_rows(input, index)`` outside autograd, for contiguous inputs like this one."""
    backend = TAKE_ROWS.choose(RowOperands(like, index, index))
    return functools.partial(TAKE_ROWS.backends.run, backend, "__call__")
