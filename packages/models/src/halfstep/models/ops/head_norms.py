"""An RMS norm over each query head and each key head of packed rows, computed in fp32."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.cuda import Kernel, Variant, gpu_of
from halfstep.core.op import Tensors, define_op
from halfstep.core.tensors import aligned, in_memory, sum_dtype, widened, without_autocast
from halfstep.models.ops import LIBRARY

__all__ = ["HEAD_NORMS", "BoundHeadNorms", "HeadNormOperands", "bind_head_norms"]

KERNEL = Kernel(
    "models/head_norms.cu",
    "head_norms",
    "Element* matrix; Element* inputs; const Factor* query_factors; const Factor* key_factors; "
    "float* sums",
    "i64 rows; int block_rows; int width; int heads; int kv_heads; int head_size; "
    "float query_eps; float key_eps",
)

_THREADS, _WARP = 256, 32
_MOST_HEAD_SIZE = 256  # of the CUDA kernel, where a warp holds a head in its registers
_MOST_BLOCKS = 512  # each has its own sums for the factors' gradients
_SIMD_ROWS = 32  # so has each task of this many rows


class HeadNormOperands(NamedTuple):
    qkv: Tensor  # [rows, (heads + 2 * kv_heads) * head size]
    query_factors: Tensor  # [head size]
    key_factors: Tensor  # in the same dtype
    heads: int
    kv_heads: int
    query_eps: float
    key_eps: float

    @property
    def widths(self) -> list[int]:
        """Of the queries, the keys and the values."""
        size = self.query_factors.shape[0]
        return [self.heads * size, self.kv_heads * size, self.kv_heads * size]


def _composite(operands: HeadNormOperands) -> Tensor:
    *sides, values = operands.qkv.split_with_sizes(operands.widths, 1)
    results = []
    with without_autocast(values.device):
        for side, factors, eps in zip(sides, operands[1:3], operands[5:], strict=True):
            heads = widened(side).unflatten(1, (-1, factors.shape[0]))
            normed = heads * (heads.square().mean(-1, keepdim=True) + eps).rsqrt() * factors
            results.append(normed.flatten(1).to(values.dtype))
        return torch.cat([*results, values], 1)


# A backend works in place on the queries and keys of a matrix. `inputs` has those columns alone:
# forward copies them there unless it is None, and backward reads them. If `sums`, backward returns
# the factors' gradients, [2, head size] in the dtype of sums.


class _Torch:
    def __init__(self, like: HeadNormOperands) -> None:
        self._heads, self._size = [like.heads, like.kv_heads], like.query_factors.shape[0]
        self._eps = like.query_eps, like.key_eps

    def forward(self, qkv: Tensor, inputs: Tensor | None, factors: Sequence[Tensor]) -> None:
        if inputs is not None:
            inputs.copy_(qkv[:, : inputs.shape[1]])
        for side, own, eps in zip(self._sides(qkv), factors, self._eps, strict=True):
            side.copy_(self._normed(side, eps)[0].mul_(own))

    def backward(self, grad: Tensor, inputs: Tensor, factors: Sequence[Tensor], sums: bool) -> Any:
        results = []
        cases = self._sides(grad), self._sides(inputs), factors, self._eps
        for side, given, own, eps in zip(*cases, strict=True):
            (normed, scales), upstream = self._normed(given, eps), widened(side)
            products = upstream * normed
            if sums:
                results.append(products.sum((0, 1)))
            means = products.mul_(own).mean(-1, keepdim=True)
            side.copy_(upstream.mul_(own).addcmul_(normed, means, value=-1).mul_(scales))
        return torch.stack(results) if sums else None

    def _sides(self, matrix: Tensor) -> Sequence[Tensor]:
        heads = torch.unflatten(matrix, 1, (-1, self._size))[:, : sum(self._heads)]
        return heads.split_with_sizes(self._heads, 1)

    def _normed(self, heads: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        wide = heads.to(sum_dtype(heads), copy=True)
        lengths = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        scales = lengths.square_().div_(self._size).add_(eps).rsqrt_()
        return wide.mul_(scales), scales


class _Cuda:
    def __init__(self, like: HeadNormOperands) -> None:
        self._gpu, self._size = gpu_of(like.qkv), like.query_factors.shape[0]
        self._variants = _variants(like.qkv.dtype, like.query_factors.dtype, self._size)
        self._scalars = like.qkv.shape[1], *like[3:5], self._size, *like[5:]
        # Enough to give each group of threads a key head.
        self._least_rows = -(-_THREADS // (_group_threads(self._size) * like.kv_heads))
        for variant in self._variants:
            self._gpu.load(variant)

    def forward(self, qkv: Tensor, inputs: Tensor | None, factors: Sequence[Tensor]) -> None:
        rows, step = qkv.shape[0], self._least_rows
        tensors, scalars = (qkv, inputs, *factors, None), (rows, step, *self._scalars)
        self._gpu.launch(self._variants[0], -(-rows // step), tensors, scalars)

    def backward(self, grad: Tensor, inputs: Tensor, factors: Sequence[Tensor], sums: bool) -> Any:
        rows = grad.shape[0]
        step = self._least_rows * (rows // (self._least_rows * _MOST_BLOCKS) + 1)
        blocks, scalars = -(-rows // step), (rows, step, *self._scalars)
        parts = grad.new_empty(blocks, 2, self._size, dtype=torch.float32) if sums else None
        self._gpu.launch(self._variants[1], blocks, (grad, inputs, *factors, parts), scalars)
        return None if parts is None else parts.sum(0)


def _on_cuda(like: HeadNormOperands) -> _Cuda | _Torch:
    return _Cuda(like) if like.query_factors.shape[0] <= _MOST_HEAD_SIZE else _Torch(like)


def _group_threads(size: int) -> int:
    """How many threads share a head, each with up to eight elements."""
    return 1 << (size // 8 - 1).bit_length() if size % 8 == 0 else _WARP


@functools.cache
def _variants(dtype: torch.dtype, factors: torch.dtype, size: int) -> list[Variant]:
    plan: Any = dict(kVector=1 if size % 8 else 8, kGroup=_group_threads(size))
    return [
        KERNEL.variant(_THREADS, Element=dtype, Factor=factors, kBackward=is_backward, **plan)
        for is_backward in (False, True)
    ]


class _Simd:
    def __init__(self, like: HeadNormOperands) -> None:
        LIBRARY.load()
        self._size, self._scalars = like.query_factors.shape[0], (_SIMD_ROWS, *like[3:])

    def forward(self, qkv: Tensor, inputs: Tensor | None, factors: Sequence[Tensor]) -> None:
        LIBRARY.call("head_norms", qkv, inputs, *factors, None, *self._scalars, False)

    def backward(self, grad: Tensor, inputs: Tensor, factors: Sequence[Tensor], sums: bool) -> Any:
        tasks = -(-grad.shape[0] // _SIMD_ROWS)
        parts = grad.new_empty(tasks, 2, self._size, dtype=torch.float32) if sums else None
        LIBRARY.call("head_norms", grad, inputs, *factors, parts, *self._scalars, True)
        return None if parts is None else parts.sum(0)


class BoundHeadNorms:
    """The op in place and outside autograd, for contiguous, 16-byte-aligned matrices."""

    def __init__(self, backend: Any, like: HeadNormOperands) -> None:
        self._kernels, self._columns = backend(like), sum(like.widths[:2])

    def forward(self, qkv: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """Returns the queries and the keys as they were, which is all that backward needs."""
        self._kernels.forward(qkv, inputs := qkv.new_empty(qkv.shape[0], self._columns), factors)
        return inputs

    def backward(
        self, inputs: Tensor, factors: Sequence[Tensor], grad: Tensor, wanted: Sequence[bool]
    ) -> Tensors:
        """Returns the factors' gradients, in their dtype."""
        sums = self._kernels.backward(grad, inputs, factors, True in wanted)
        if sums is None:
            return None, None
        of_query, of_key = sums.to(factors[0].dtype).unbind()
        return of_query if wanted[0] else None, of_key if wanted[1] else None


def _copy(matrix: Tensor) -> Tensor:
    return matrix.clone(memory_format=torch.contiguous_format)


def _forward(backend: Any, operands: HeadNormOperands) -> Tensors:
    backend(operands).forward(output := _copy(operands.qkv), None, operands[1:3])
    return [output]


def _backward(
    backend: Any, operands: HeadNormOperands, saved: Tensors, grad: Tensor, wanted: Sequence[bool]
) -> Tensors:
    inputs, grad = aligned(operands.qkv[:, : sum(operands.widths[:2])]), _copy(in_memory(grad))
    grads = BoundHeadNorms(backend, operands).backward(inputs, operands[1:3], grad, wanted[1:])
    # A registered op's results may not share memory.
    return [grad if wanted[0] else None, *(None if g is None else g.clone() for g in grads)]


def _probe(backend: Any, like: HeadNormOperands) -> Tensors:
    device, size = like.qkv.device, min(like.query_factors.shape[0], _MOST_HEAD_SIZE)
    qkv, grad = probe_values(2, 37, 8 * size, seed=0, device=device, dtype=like.qkv.dtype)
    factors = probe_values(2, size, seed=1, device=device, dtype=like.query_factors.dtype).unbind()
    bound = BoundHeadNorms(backend, HeadNormOperands(qkv, factors[0], factors[1], 4, 2, 0.1, 0.2))
    return [qkv, grad, *bound.backward(bound.forward(qkv, factors), factors, grad, (True, True))]


HEAD_NORMS = define_op(
    name="head_norms",
    operands=HeadNormOperands,
    differentiable=3,
    backends=Backends("head_norms", torch=_Torch, cuda=_on_cuda, simd=_Simd),
    composite=_composite,
    forward=_forward,
    backward=_backward,
    probe=_probe,
)


def bind_head_norms(like: HeadNormOperands) -> BoundHeadNorms:
    """On the backend that the op takes for these operands."""
    return HEAD_NORMS.backends.run(HEAD_NORMS.choose(like), BoundHeadNorms, like)  # type: ignore[no-any-return]
