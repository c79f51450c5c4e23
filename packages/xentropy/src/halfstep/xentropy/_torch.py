"""The PyTorch backend: fp32 arithmetic on one chunk of rows at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from halfstep.core.chunks import row_chunks
from halfstep.core.tensors import sum_dtype
from halfstep.xentropy._operands import Labels, check_targets_in_range

# An exponential is 0 this far below the maximum, even in float64.
_FARTHEST = -800.0


def forward(logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    rows, classes = logits.shape
    if logits.device.type == "cpu":
        check_targets_in_range(labels, classes)
    dtype = sum_dtype(logits)
    maximum, exponentials, weighted_sum = logits.new_zeros((3, rows), dtype=dtype)
    for chunk, x in _widened_chunks(logits, labels):
        maximum[chunk] = largest = x.amax(1)
        x -= largest[:, None]
        if labels.smoothing:
            weighted_sum[chunk] = (x if labels.weight is None else x * labels.weight).sum(1)
        exponentials[chunk] = _exp_(x).sum(1)

    index, target_weight = _look_up_targets(labels, classes, dtype)
    log_sum = exponentials.log()
    losses = (maximum - logits.gather(1, index).squeeze(1) + log_sum) * target_weight
    if labels.smoothing:
        uniform = log_sum * _total_weight(labels, classes) - weighted_sum
        losses = (1 - labels.smoothing) * losses + labels.smoothing / classes * uniform
    counted = labels.counted
    return losses.where(counted, 0), torch.stack([maximum, log_sum]).where(counted, 0)


def scores(logits: Tensor, labels: Labels) -> Tensor:
    rows, classes = logits.shape
    if logits.device.type == "cpu":
        check_targets_in_range(labels, classes)
    dtype = sum_dtype(logits)
    maximum, exponentials, moment, squares, mean = logits.new_zeros((5, rows), dtype=dtype)
    for chunk, x in _widened_chunks(logits, labels):
        mean[chunk] = x.mean(1)
        maximum[chunk] = largest = x.amax(1)
        x.sub_(largest[:, None]).clamp_(min=_FARTHEST)  # which keeps 0 * -inf out of the moment
        powers = torch.mul(x, math.log2(math.e)).exp2_()
        exponentials[chunk] = powers.sum(1)
        moment[chunk] = x.mul_(powers).sum(1)
        squares[chunk] = powers.square_().sum(1)

    index, one_if_in_range = _look_up_targets(labels, classes, dtype)
    margin = (logits.gather(1, index).squeeze(1) - maximum) * one_if_in_range
    is_top1 = margin == 0
    # argmax is slow on a CPU. It only has to break ties, whose exponentials add up to at least 2.
    unsure = (is_top1 & (exponentials > 1.5)).nonzero()[:, 0] if logits.is_cpu else slice(None)
    is_top1[unsure] = logits[unsure].argmax(1) == labels.target[unsure]
    log_sum = exponentials.log()
    entropy, log_sum_squares = log_sum - moment / exponentials, squares.log() - 2 * log_sum
    fields = [maximum, log_sum, margin - log_sum, entropy, log_sum_squares, mean, is_top1]
    return torch.stack(fields).where(labels.counted, 0)


def total(losses: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    if labels.reduction == "sum":
        return losses.sum(), losses.new_ones(())
    if labels.weight is None:
        divisor = labels.counted.sum().to(losses.dtype)
    else:
        index = labels.target.clamp(0, len(labels.weight) - 1)
        divisor = labels.weight[index].where(labels.counted, 0).sum()
    share = divisor.reciprocal().where(divisor != 0, 0)
    return losses.sum() * share, share


def backward(
    logits: Tensor,
    labels: Labels,
    normalisers: Tensor,
    upstream: Tensor,
    share: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    rows, classes = logits.shape
    upstream = (upstream if share is None else upstream * share).expand(rows)[:, None]
    index, target_weight = _look_up_targets(labels, classes, normalisers.dtype)
    at_target = upstream * (1 - labels.smoothing) * target_weight[:, None]
    per_weight = upstream * (labels.smoothing / classes)
    mass = at_target + per_weight * _total_weight(labels, classes)
    maximum, log_sum = normalisers[:, :, None]
    per_exponential = mass / log_sum.exp()

    grad = logits.new_empty((rows, classes)) if out is None else out
    for chunk, x in _widened_chunks(logits, labels):
        _exp_(x.sub_(maximum[chunk])).mul_(per_exponential[chunk])
        if labels.smoothing and labels.weight is not None:
            x.addcmul_(per_weight[chunk], labels.weight, value=-1)
        elif labels.smoothing:
            x.sub_(per_weight[chunk])
        x.scatter_add_(1, index[chunk], -at_target[chunk])
        grad[chunk] = x if isinstance(chunk, slice) else x.to(grad.dtype)

    if logits.device.type == "cpu":
        return grad.index_fill_(0, (~labels.counted).nonzero().squeeze(1), 0)
    return grad.masked_fill_(~labels.counted[:, None], 0)


def _widened_chunks(logits: Tensor, labels: Labels) -> Iterator[tuple[slice | Tensor, Tensor]]:
    """Copies of a few rows, to overwrite. Ignored rows are left out where that takes no sync."""
    counted = None
    if logits.device.type == "cpu" and not labels.counted.all():
        counted = labels.counted.nonzero().squeeze(1)
    chunks = row_chunks(logits if counted is None else logits[: len(counted)])
    if not chunks:
        return
    scratch = logits.new_empty((chunks[0].stop, logits.shape[1]), dtype=sum_dtype(logits))
    for chunk in chunks:
        copy = scratch[: chunk.stop - chunk.start]
        if counted is None:
            yield chunk, copy.copy_(logits[chunk])
        else:
            yield counted[chunk], copy.copy_(logits.index_select(0, counted[chunk]))


def _exp_(x: Tensor) -> Tensor:
    """In-place exp. On a CPU it uses exp2, which is twice as fast on AMD's."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def _look_up_targets(labels: Labels, classes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A column that is safe to index with, and each target's weight: NaN if it is out of range."""
    index = labels.target.clamp(0, classes - 1)
    weight = torch.ones_like(index, dtype=dtype) if labels.weight is None else labels.weight[index]
    return index[:, None], weight.where(index == labels.target, math.nan)


def _total_weight(labels: Labels, classes: int) -> Tensor | int:
    return classes if labels.weight is None else labels.weight.sum()
