"""The CUDA backend: launch plans for ``csrc/xentropy``."""

import functools

import torch
from torch import Tensor

from halfstep.core.cuda import Kernel, KernelsUnavailableError, Variant, gpu_of, is_aligned
from halfstep.xentropy._operands import SCORES, Labels

_POINTERS = "const Logit* logits; const i64* target; const float* weight; const float* total_weight"
_SCALARS = "i64 rows; i64 row_stride; i64 ignore_index; int classes; float smoothing"

FORWARD = Kernel(
    "xentropy/forward.cu",
    "xentropy_forward",
    f"{_POINTERS}; float* losses; float* normalisers; {_SCALARS}",
)
ROW_SCORES = Kernel(
    "xentropy/scores.cu", "xentropy_scores", f"{_POINTERS}; float* scores; {_SCALARS}"
)
TOTAL = Kernel(
    "xentropy/total.cu",
    "xentropy_total",
    "const float* losses; const i64* target; const float* weight; float* loss; float* share",
    "i64 rows; i64 ignore_index; i64 classes; int mean",
)
BACKWARD = Kernel(
    "xentropy/backward.cu",
    "xentropy_backward",
    f"{_POINTERS}; const float* normalisers; const float* upstream; const float* share",
    f"Logit* grad_logits; {_SCALARS}; i64 upstream_stride; i64 grad_stride",
)

# (up to this many vectors in a row, threads for the row). A thread should get several vectors, to
# keep its loads in flight together.
_ROW_THREADS = ((4, 1), (32, 8), (256, 32), (1024, 128), (8192, 256))
_MOST_ROW_THREADS = 512
_THREADS = 128
_TOTAL_THREADS = 1024
_MOST_CLASSES = 2**30  # columns are ints in the kernels


def forward(logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(rows := logits.shape[0], dtype=torch.float32)
    normalisers = losses.new_empty(2, rows)
    _launch_rows(FORWARD, logits, labels, True, (losses, normalisers))
    return losses, normalisers


def scores(logits: Tensor, labels: Labels) -> Tensor:
    out = logits.new_empty(SCORES, logits.shape[0], dtype=torch.float32)
    _launch_rows(ROW_SCORES, logits, labels, True, (out,))
    return out


def total(losses: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    share = torch.empty_like(loss := losses.new_empty(()))
    classes = 0 if labels.weight is None else len(labels.weight)
    tensors = (losses, labels.target, labels.weight, loss, share)
    scalars = (losses.shape[0], labels.ignore_index, classes, labels.reduction == "mean")
    gpu_of(losses).launch(TOTAL.variant(_TOTAL_THREADS), 1, tensors, scalars)
    return loss, share


def backward(
    logits: Tensor,
    labels: Labels,
    normalisers: Tensor,
    upstream: Tensor,
    share: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    grad = logits.new_empty(*logits.shape) if out is None else out
    row_gap = (logits.stride(0) - grad.stride(0)) * logits.itemsize
    in_step = is_aligned(logits, grad) and row_gap % 16 == 0
    upstream_stride = upstream.stride(0) if upstream.dim() else 0
    tensors = (normalisers, upstream, share, grad)
    _launch_rows(BACKWARD, logits, labels, in_step, tensors, upstream_stride, grad.stride(0))
    return grad


def _launch_rows(
    kernel: Kernel,
    logits: Tensor,
    labels: Labels,
    vectorised: bool,
    tensors: tuple[Tensor | None, ...],
    *scalars: int,
) -> None:
    target, weight, ignore_index, smoothing, _ = labels
    rows, classes = logits.shape
    variant, block_rows = _plan(
        kernel, logits.dtype, classes, vectorised, weight is not None, smoothing > 0
    )
    total_weight = weight.sum() if weight is not None and smoothing > 0 else None
    tensors = (logits, target, weight, total_weight, *tensors)
    numbers = (rows, logits.stride(0), ignore_index, classes, smoothing, *scalars)
    gpu_of(logits).launch(variant, -(-rows // block_rows), tensors, numbers)


@functools.cache
def _plan(
    kernel: Kernel,
    dtype: torch.dtype,
    classes: int,
    vectorised: bool,
    weighted: bool,
    smoothed: bool,
) -> tuple[Variant, int]:
    """The variant, and the rows that one block takes."""
    if classes > _MOST_CLASSES:
        raise KernelsUnavailableError(f"the kernels take at most {_MOST_CLASSES} classes")
    vector = 16 // dtype.itemsize if vectorised else 1
    fitting = (threads for most, threads in _ROW_THREADS if classes // vector <= most)
    row_threads = next(fitting, _MOST_ROW_THREADS)
    threads = max(row_threads, _THREADS)
    options = dict(kVector=vector, kWeighted=weighted, kSmoothed=smoothed)
    variant = kernel.variant(threads, Logit=dtype, kRowThreads=row_threads, **options)
    return variant, threads // row_threads
