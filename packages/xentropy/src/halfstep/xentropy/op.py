"""Cross-entropy of given logits, as an op.

Each backend has four functions. ``logits`` is rows by classes, and other floats are at least fp32.

- ``forward`` returns each row's loss and two normalisers, all 0 for an ignored row. These are the
  row's maximum, and ``log(sum(exp(logits - maximum)))``. Their sum is the log-sum-exp, but they
  are kept apart because a large maximum would round the second away.
- ``total`` returns the losses' sum or mean, and the ``share`` that each loss has in it.
- ``backward`` returns the logits' gradient. ``upstream`` is a scalar, or one per row at any stride.
  The gradient goes into ``out`` if that is given. Its rows may have gaps, except with SIMD. It may
  be ``logits`` itself, except with CUDA.
- ``scores`` returns the normalisers and then the fields of ``TokenScores``, stacked, and all 0 for
  an ignored row. It takes no class weights or smoothing.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.op import Tensors, contiguous, define_op, is_exporting
from halfstep.core.tensors import fp32_scalar, in_memory, sum_dtype
from halfstep.xentropy import _cuda, _simd, _torch
from halfstep.xentropy._operands import Labels

__all__ = ["CROSS_ENTROPY", "Operands", "label_tensors", "with_adjacent_classes"]

BACKENDS = Backends("xentropy", torch=_torch, cuda=_cuda, simd=_simd)

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Operands(NamedTuple):
    """The logits, then the fields of Labels."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    smoothing: float
    reduction: str

    @property
    def labels(self) -> Labels:
        return Labels._make(self[1:])


def label_tensors(
    target: Tensor, weight: Tensor | None, rows: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    if target.dtype not in _INDEX_DTYPES:
        raise TypeError(f"target must hold integer class indices, got {target.dtype}")
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"target must have shape {tuple(rows.shape[:-1])} to match input, "
            f"got {tuple(target.shape)}"
        )
    weight = None if weight is None else in_memory(weight.to(dtype))
    return in_memory(target.long().flatten()), weight


def with_adjacent_classes(logits: Tensor) -> Tensor:
    """Make each row contiguous. Backends take any row stride."""
    return (logits if logits.stride(1) == 1 else logits.contiguous()).resolve_neg()


def composite(operands: Operands) -> Tensor:
    logits, labels = operands.logits, operands.labels
    # Blanking the ignored rows keeps NaN in them out of the gradient.
    logits = logits.to(sum_dtype(logits)).where(labels.counted[:, None], 0)
    if is_exporting():
        losses = _exportable_losses(logits, labels)
    else:
        losses = F.cross_entropy(
            logits,
            labels.target,
            labels.weight,
            ignore_index=labels.ignore_index,
            reduction="none",
            label_smoothing=labels.smoothing,
        )
    return losses if labels.reduction == "none" else _torch.total(losses, labels)[0]


def _exportable_losses(logits: Tensor, labels: Labels) -> Tensor:
    """Each row's loss in basic ops: ONNX export mishandles ``F.cross_entropy``'s options."""
    terms = -logits.log_softmax(1)
    terms = terms if labels.weight is None else terms * labels.weight
    losses = terms.gather(1, labels.target.where(labels.counted, 0)[:, None])[:, 0]
    if labels.smoothing:
        losses = losses * (1 - labels.smoothing) + terms.mean(1) * labels.smoothing
    return losses.where(labels.counted, 0)


def _forward(backend: Any, operands: Operands) -> Tensors:
    labels = operands.labels
    losses, normalisers = backend.forward(operands.logits, labels)
    loss, share = (losses, None) if labels.reduction == "none" else backend.total(losses, labels)
    return loss, normalisers, share


def _backward(backend: Any, operands: Operands, saved: Any, grad: Tensor, _: Any) -> Tensors:
    logits, (normalisers, share) = operands.logits, saved
    return [backend.backward(logits, operands.labels, normalisers, grad.resolve_neg(), share)]


def _empty_outputs(operands: Operands) -> Tensors:
    loss = empty_loss(operands.labels, sum_dtype(operands.logits))
    share = None if operands.reduction == "none" else loss.new_empty(())
    return loss, loss.new_empty((2, operands.logits.shape[0])), share


def empty_loss(labels: Labels, dtype: torch.dtype) -> Tensor:
    shape = labels.target.shape if labels.reduction == "none" else ()
    return labels.target.new_empty(shape, dtype=dtype)


def probe(backend: Any, dtype: torch.dtype, like: Labels) -> Tensors:
    classes, device = 2503, like.target.device  # spans warps, and leaves rows unaligned
    logits = probe_values(4, classes, seed=0, device=device, dtype=dtype) * 4
    target = torch.tensor([0, -100, 1250, classes - 1], device=device)
    weight = probe_values(classes, seed=1, device=device, dtype=torch.float32).abs() + 0.5
    options = (None if like.weight is None else weight, -100, 0.1 * bool(like.smoothing), "mean")
    operands = Operands(logits, target, *options)
    loss, *saved = _forward(backend, operands)
    return [loss, *saved, *_backward(backend, operands, saved, fp32_scalar(1024, device), None)]


CROSS_ENTROPY = define_op(
    name="cross_entropy",
    operands=Operands,
    differentiable=1,
    backends=BACKENDS,
    composite=composite,
    empty_outputs=_empty_outputs,
    saved_count=2,
    probe=lambda backend, like: probe(backend, like.logits.dtype, like.labels),
    forward=_forward,
    backward=_backward,
    laid_out=lambda o: Operands(with_adjacent_classes(o.logits), *contiguous(o.labels)),
)
