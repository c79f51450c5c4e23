"""The sums over the rows of two matrices, which are the gradients of two biases."""

from typing import Any, overload

from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.cuda import Kernel, gpu_of, is_aligned
from halfstep.models._ops import LIBRARY

__all__ = ["column_sums"]

KERNEL = Kernel(
    "models/column_sums.cu",
    "column_sums",
    "const Element* first; const Element* second; Element* first_sums; Element* second_sums",
    "i64 rows; i64 first_width; i64 second_width; u32 first_blocks",
)

_THREADS = 256
_BLOCK_COLUMNS = 32  # few, because blocks cannot share the rows


def _on_torch(first: Tensor, second: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return first.sum(0), None if second is None else second.sum(0)


def _on_cuda(first: Tensor, second: Tensor | None) -> tuple[Tensor, Tensor | None]:
    rows, first_width = first.shape
    second_width = 0 if second is None else second.shape[1]
    vector = 16 // first.itemsize
    if first_width % vector or second_width % vector or not is_aligned(first, second):
        vector = 1
    variant = KERNEL.variant(_THREADS, Element=first.dtype, kVector=vector, kColumns=_BLOCK_COLUMNS)
    first_blocks = -(-first_width // _BLOCK_COLUMNS)
    blocks = first_blocks + -(-second_width // _BLOCK_COLUMNS)
    sums, scalars = _empty_sums(first, second), (rows, first_width, second_width, first_blocks)
    gpu_of(first).launch(variant, blocks, (first, second, *sums), scalars)
    return sums


def _on_simd(first: Tensor, second: Tensor | None) -> tuple[Tensor, Tensor | None]:
    sums = _empty_sums(first, second)
    LIBRARY.call("column_sums", first, second, *sums, first.shape[0])
    return sums


def _empty_sums(first: Tensor, second: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return first.new_empty(first.shape[1]), None if second is None else first.new_empty(
        second.shape[1]
    )


def _run(backend: Any, first: Tensor, second: Tensor | None) -> Any:
    return backend(first, second)


def _probe(backend: Any, like: Tensor) -> Any:
    first = probe_values(70, 72, seed=0, device=like.device, dtype=like.dtype)
    return backend(first, first[:, 32:].contiguous())


_BACKENDS = Backends("column_sums", torch=_on_torch, cuda=_on_cuda, simd=_on_simd)


@overload
def column_sums(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]: ...
@overload
def column_sums(first: Tensor, second: None = None) -> tuple[Tensor, None]: ...
def column_sums(first: Tensor, second: Tensor | None = None) -> Any:
    """The matrices have one dtype and as many rows. Sums are taken in fp32, outside autograd."""
    backend = _BACKENDS.choose((first,), lambda module: _probe(module, first))
    return _BACKENDS.run(backend, _run, first, second)
