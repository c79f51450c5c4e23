"""16-bit matrix products on a CPU as tensor cores compute them: in fp32, rounded once."""

import math
import threading

import torch
from torch import Tensor

from halfstep.core._products import (
    MOST_BLOCK_ELEMENTS,
    add_product_,
    onednn_product,
    prefers_onednn,
)

# Operands are widened in tiles of at most this many rows and columns. That bounds the scratch
# memory at 108 MiB a thread, and a tile is still used thousands of times for each conversion.
_TILE = 3072


class _Scratch(threading.local):
    """Buffers that last: each page of a fresh one would cost a fault."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def matrix(self, role: str, rows: int, columns: int) -> Tensor:
        buffer = self._buffers.get(role)
        if buffer is None or len(buffer) < rows * columns:
            with torch.inference_mode(False):
                buffer = torch.empty(rows * columns, dtype=torch.float32, device="cpu")
            self._buffers[role] = buffer
        return buffer.as_strided((rows, columns), (columns, 1))

    def widened(self, role: str, matrix: Tensor) -> Tensor:
        """A copy in the order that the matrix has in memory: transposing would be slow."""
        rows, columns = matrix.shape
        if matrix.stride(0) == 1 and matrix.stride(1) != 1:
            return self.matrix(role, columns, rows).t().copy_(matrix)
        return self.matrix(role, rows, columns).copy_(matrix)


_scratch = _Scratch()


def addmm(
    bias: Tensor | None, left: Tensor, right: Tensor, out: Tensor, beta: float, alpha: float
) -> Tensor:
    """Store ``beta * bias + alpha * left @ right`` in ``out``. No dimension may be empty."""
    (rows, depth), columns = left.shape, right.shape[1]
    if max(rows, depth, columns) <= _TILE:
        is_layer = alpha == 1 and (bias is None or (beta == 1 and bias.shape == (columns,)))
        if is_layer and out.numel() <= MOST_BLOCK_ELEMENTS and prefers_onednn(rows, depth, columns):
            # oneDNN needs whole rows here, and would transpose on one thread to get them.
            left = _scratch.matrix("left", rows, depth).copy_(left)
            bias = None if bias is None else bias.float().contiguous()
            return out.copy_(onednn_product(left, _scratch.widened("right", right), bias))
        total = _start(bias, rows, columns)
        wide = _scratch.widened("left", left), _scratch.widened("right", right)
        return out.copy_(add_product_(total, *wide, 0 if bias is None else beta, alpha))

    if bias is not None:
        bias = bias.expand(rows, columns)
    held: dict[str, tuple[tuple[slice, slice], Tensor]] = {}  # each buffer's tile

    def tile(role: str, matrix: Tensor, first: slice, second: slice) -> Tensor:
        if role not in held or held[role][0] != (first, second):
            held[role] = (first, second), _scratch.widened(role, matrix[first, second])
        return held[role][1]

    for row in _tiles(rows):
        for column in _tiles(columns):
            part = out[row, column]
            total = _start(None if bias is None else bias[row, column], *part.shape)
            keep = 0 if bias is None else beta
            for inner in _tiles(depth):
                wide = tile("left", left, row, inner), tile("right", right, inner, column)
                add_product_(total, *wide, keep, alpha)
                keep = 1
            part.copy_(total)
    return out


def _start(bias: Tensor | None, rows: int, columns: int) -> Tensor:
    total = _scratch.matrix("total", rows, columns)
    if bias is None:
        return total
    if bias.dim() == 2 and bias.stride(0) == 0:
        bias = bias[0]
    return total.copy_(bias.float() if bias.dim() == 1 else bias)


def _tiles(size: int) -> list[slice]:
    length = math.ceil(size / math.ceil(size / _TILE))
    return [slice(start, start + length) for start in range(0, size, length)]
