"""16-bit matrix products on a CPU as tensor cores compute them: in fp32, rounded once."""

import math
import platform
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from halfstep.core.cpu.cpu_matmul import (
    MOST_BLOCK_ELEMENTS,
    add_matmul_,
    onednn_matmul,
    padded_size,
    prefers_onednn,
)
from halfstep.core.torch_private import onednn_has_bf16, run_while_tracing

__all__ = ["addmm", "has_bf16_vectors_only", "has_matrix_hardware"]

# Operands are upcast in tiles of at most this many rows and columns. That bounds the scratch
# memory at 108 MiB a thread, and a tile is still used thousands of times for each conversion.
_TILE = 3072

Padding = Callable[[int], int]  # maps a dimension's size to its padded size


class _Scratch(threading.local):
    """Reusable fp32 buffers: newly allocated memory costs a page fault for every page."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def matrix(self, role: str, rows: int, columns: int) -> Tensor:
        buffer = self._buffers.get(role)
        if buffer is None or len(buffer) < rows * columns:
            with torch.inference_mode(False):
                buffer = torch.empty(rows * columns, dtype=torch.float32, device="cpu")
            self._buffers[role] = buffer
        return buffer.as_strided((rows, columns), (columns, 1))

    def widened(self, role: str, matrix: Tensor, pad: Padding, keep_order: bool = True) -> Tensor:
        """The matrix in fp32, padded with zeros. A transposed one stays so, which copies faster."""
        if keep_order and matrix.stride(0) == 1 and matrix.stride(1) != 1:
            return self.widened(role, matrix.t(), pad, keep_order=False).t()
        rows, columns = matrix.shape
        if _is_ready(matrix, pad):
            return matrix
        copy = self.matrix(role, pad(rows), pad(columns))
        if len(copy) > rows:
            copy[rows:].zero_()
        if copy.shape[1] > columns:
            copy[:, columns:].zero_()
        _corner(copy, matrix.shape).copy_(matrix)
        return copy


_scratch = _Scratch()


@run_while_tracing
def has_matrix_hardware(dtype: torch.dtype) -> bool:
    """Whether torch's own products in this dtype run on instructions made for it."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if platform.machine().lower() in ("arm64", "aarch64"):
        return dtype == torch.bfloat16 and onednn_has_bf16()
    feature = "amx_fp16" if dtype == torch.float16 else "avx512_bf16"
    return bool(torch.cpu.get_capabilities().get(feature))


def has_bf16_vectors_only() -> bool:
    """Whether this CPU has AVX512-BF16 but not AMX, as a Zen 4 or 5 does."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") and not features.get("amx_bf16"))


def addmm(
    bias: Tensor | None, left: Tensor, right: Tensor, out: Tensor, beta: float, alpha: float
) -> Tensor:
    """Store ``beta * bias + alpha * left @ right`` in ``out``. No dimension may be empty."""
    (rows, depth), columns = left.shape, right.shape[1]
    on_onednn = prefers_onednn(rows, depth, columns)
    pad: Padding = padded_size if on_onednn else int
    if max(rows, depth, columns) <= _TILE:
        is_layer = alpha == 1 and (bias is None or (beta == 1 and bias.shape == (columns,)))
        wide_right = _scratch.widened("right", right, pad)
        if is_layer and on_onednn and out.numel() <= MOST_BLOCK_ELEMENTS:
            # oneDNN needs whole rows here, and would transpose on one thread to get them.
            wide_left = _scratch.widened("left", left, pad, keep_order=False)
            if bias is not None:
                bias = torch.nn.functional.pad(bias.float(), (0, pad(columns) - columns))
            total = onednn_matmul(wide_left, wide_right, bias)
        elif bias is None and _is_ready(out, pad):
            return add_matmul_(out, _scratch.widened("left", left, pad), wide_right, 0, alpha)
        else:
            total, keep = _start(bias, out.shape, pad), 0 if bias is None else beta
            add_matmul_(total, _scratch.widened("left", left, pad), wide_right, keep, alpha)
        return out.copy_(_corner(total, out.shape))

    if bias is not None:
        bias = bias.expand(rows, columns)
    held: dict[str, tuple[tuple[slice, slice], Tensor]] = {}  # the tile now in each buffer

    def tile(role: str, matrix: Tensor, first: slice, second: slice) -> Tensor:
        if role not in held or held[role][0] != (first, second):
            held[role] = (first, second), _scratch.widened(role, matrix[first, second], pad)
        return held[role][1]

    for row in _tiles(rows):
        for column in _tiles(columns):
            part = out[row, column]
            total = _start(None if bias is None else bias[row, column], part.shape, pad)
            keep = 0 if bias is None else beta
            for inner in _tiles(depth):
                wide = tile("left", left, row, inner), tile("right", right, inner, column)
                add_matmul_(total, *wide, keep, alpha)
                keep = 1
            part.copy_(_corner(total, part.shape))
    return out


def _is_ready(matrix: Tensor, pad: Padding) -> bool:
    """Whether a product can use this matrix as it is."""
    is_dense = matrix.is_contiguous() and not matrix.is_neg()
    return matrix.dtype == torch.float32 and is_dense and all(pad(n) == n for n in matrix.shape)


def _start(bias: Tensor | None, shape: torch.Size, pad: Padding) -> Tensor:
    total = _scratch.matrix("total", *map(pad, shape))
    if bias is not None:
        if bias.dim() == 2 and bias.stride(0) == 0:
            bias = bias[0]
        _corner(total, shape).copy_(bias.float() if bias.dim() == 1 else bias)
    return total


def _corner(padded: Tensor, shape: torch.Size) -> Tensor:
    return padded if padded.shape == shape else padded[: shape[0], : shape[1]]


def _tiles(size: int) -> list[slice]:
    length = math.ceil(size / math.ceil(size / _TILE))
    return [slice(start, start + length) for start in range(0, size, length)]
