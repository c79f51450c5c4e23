"""fp32 matrix products on whichever of torch's two CPU libraries is faster."""

import functools

import torch
from torch import Tensor

from halfstep.core.torch_private import onednn_linear

__all__ = ["MOST_BLOCK_ELEMENTS", "add_matmul_", "onednn_matmul", "padded_size", "prefers_onednn"]

# oneDNN generates code for each new shape, which takes about as long as this many multiplications.
_LEAST_MULTIPLICATIONS = 1 << 25
_LEAST_SIDE = 16
MOST_BLOCK_ELEMENTS = 1 << 22  # oneDNN allocates each result, so large ones are made in blocks


def add_matmul_(
    total: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    """``total.addmm_(left, right, beta=beta, alpha=alpha)``, outside autograd."""
    is_fp32 = total.dtype == left.dtype == right.dtype == torch.float32
    if not (is_fp32 and total.is_cpu and prefers_onednn(len(left), len(right), total.shape[1])):
        return total.addmm_(left, right, beta=beta, alpha=alpha)
    right = _without_gaps(right)
    rows = max(_LEAST_SIDE, MOST_BLOCK_ELEMENTS // total.shape[1])
    for block, operand in zip(total.split(rows), left.split(rows), strict=True):
        product = onednn_matmul(operand, right)
        if beta == 0:
            torch.mul(product, alpha, out=block)
        else:
            (block if beta == 1 else block.mul_(beta)).add_(product, alpha=alpha)
    return total


def onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias``, with one bias for each column."""
    return onednn_linear(left, _without_gaps(right).t(), bias)


def _without_gaps(right: Tensor) -> Tensor:
    """Make the operand dense, or oneDNN takes a reference loop that is a thousand times slower."""
    return right if right.t().is_contiguous() else right.contiguous()


def padded_size(size: int) -> int:
    """Round a matrix's side up to one of eight sizes for each doubling, so that shapes repeat.

    oneDNN keeps the code of its last thousand shapes, at about a megabyte each.
    """
    step = max(_LEAST_SIDE, 1 << size.bit_length() >> 4)
    return -(-size // step) * step


def prefers_onednn(rows: int, depth: int, columns: int) -> bool:
    return (
        rows * depth * columns >= _LEAST_MULTIPLICATIONS
        and min(rows, depth, columns) >= _LEAST_SIDE
        and _mkl_ignores_avx512()
        and bool(torch.backends.mkldnn.enabled)
    )


@functools.cache
def _mkl_ignores_avx512() -> bool:
    """On AMD's CPUs, which alone have SSE4a, MKL uses no AVX-512 and is half as fast as oneDNN."""
    features = torch.cpu.get_capabilities()
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(libraries and features.get("sse4a") and features.get("avx512_f"))
