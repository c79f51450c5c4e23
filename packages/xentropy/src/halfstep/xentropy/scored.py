"""Linear cross-entropy that also gives what a trainer logs, while each chunk of logits exists."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.op import Tensors
from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.xentropy._functional import linear_operands
from halfstep.xentropy._linear import LINEAR_CROSS_ENTROPY, LinearOperands
from halfstep.xentropy._operands import Labels

__all__ = ["Scores", "scored_linear_cross_entropy"]

_PLAIN: Any = LINEAR_CROSS_ENTROPY


class Scores(NamedTuple):
    """Sums over the rows that are not ignored. Only ``loss`` has a gradient."""

    loss: Tensor
    nll_loss: Tensor  # the loss without label smoothing
    correct: Tensor | None  # int64: how many rows have their largest logit at the target


def scored_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    counts_correct: bool = False,
) -> Scores:
    """``linear_cross_entropy`` with ``reduction="sum"``, and the other sums of ``Scores``."""
    options = None, ignore_index, "sum", label_smoothing
    operands = linear_operands(input, linear_weight, target, linear_bias, *options)
    if not (label_smoothing or counts_correct):
        loss = LINEAR_CROSS_ENTROPY(operands)
        return Scores(loss, loss.detach().clone(), None)
    sums = _OPS[counts_correct](operands)
    logged = sums.detach()
    return Scores(sums[0], logged[1], logged[2].long() if counts_correct else None)


def _correct(logits: Tensor, labels: Labels) -> Tensor:
    return (logits.argmax(1) == labels.target) & labels.counted


class _Tally:
    """A backend that keeps the scores of each row that it is given."""

    def __init__(self, backend: Any, counts_correct: bool) -> None:
        self.backward, self.total, self._forward = backend.backward, backend.total, backend.forward
        self.columns: list[list[Tensor]] = [[], []] if counts_correct else [[]]

    def forward(self, logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        losses, normalisers = self._forward(logits, labels)
        at_target = logits.gather(1, labels.target.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        maximum, log_sum = normalisers
        self.columns[0].append((maximum - at_target).add_(log_sum).where(labels.counted, 0))
        for column in self.columns[1:]:
            column.append(_correct(logits, labels))
        return losses, normalisers

    def sums(self, loss: Tensor) -> Tensor:
        sums = [
            (torch.cat(rows) if rows[1:] else rows[0]).sum(dtype=loss.dtype) if rows else 0 * loss
            for rows in self.columns
        ]
        return torch.stack([loss, *sums])


def _define(name: str, counts_correct: bool) -> Any:
    """An op whose output is the vector of sums. Backward takes only the first one's gradient."""

    def forward(plain: Any, backend: Any, operands: LinearOperands) -> Tensors:
        tally = _Tally(backend, counts_correct)
        loss, *saved = plain(tally, operands)
        return tally.sums(loss), *saved

    def backward(backend: Any, operands: Any, saved: Any, grad: Tensor, wanted: Any) -> Any:
        return _PLAIN.backward(backend, operands, saved, grad[0], wanted)

    def composite(operands: LinearOperands) -> Tensor:
        sums = [_PLAIN.composite(operands), _PLAIN.composite(operands._replace(smoothing=0.0))]
        if counts_correct:
            dtype = sum_dtype(*operands[:3])
            layer: Any = [None if each is None else each.to(dtype) for each in operands[:3]]
            with without_autocast(operands.input.device):
                sums.append(_correct(F.linear(*layer), operands.labels).sum(dtype=dtype))
        return torch.stack(sums)

    def empty_outputs(operands: LinearOperands) -> Tensors:
        loss, *saved = _PLAIN.empty_outputs(operands)
        return loss.new_empty(2 + counts_correct), *saved

    return dataclasses.replace(
        _PLAIN,
        name=name,
        forward=functools.partial(forward, _PLAIN.forward),
        eager_forward=functools.partial(forward, _PLAIN.eager_forward),
        backward=backward,
        composite=composite,
        empty_outputs=empty_outputs,
    )


_OPS = {
    False: _define("linear_cross_entropy_with_nll", False),
    True: _define("linear_cross_entropy_with_accuracy", True),
}
