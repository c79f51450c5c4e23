"""Each token's log-probability under a linear head, and what a trainer logs, a chunk at a time.

Any loss may follow, so each row has its own upstream gradient. That only scales the row of the
input's gradient, which forward therefore computes while the logits exist: a frozen head takes two
matrix products. The weight's gradient is a sum over the rows, and takes one more product if

- there are so few rows that their logits' gradient is smaller than it, and is kept instead; or
- the caller has foreseen the upstream gradient up to a factor, so that forward can take the sum.

Otherwise backward computes the logits again, which makes four.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.backends import probe_values
from halfstep.core.cpu.cpu_matmul import padded_size, prefers_onednn
from halfstep.core.op import Tensors, gradients_by_autograd, needs_torch_ops
from halfstep.core.tensors import needs_grad, sum_dtype, without_autocast
from halfstep.core.torch_private import disable_dynamo
from halfstep.xentropy._functional import linear_operands
from halfstep.xentropy._head import head_for
from halfstep.xentropy._layer_gradients import LayerGradients
from halfstep.xentropy._linear import SCALED_BOUND, logits_gradient
from halfstep.xentropy._operands import SCORES, Labels
from halfstep.xentropy.op import BACKENDS

__all__ = ["TokenScores", "Weighting", "token_scores"]

IGNORED = -100
# Each chunk reads the whole weight, so it needs this many rows to keep the arithmetic busy.
_CPU_LEAST_ROWS, _ACCELERATOR_LEAST_ROWS = 256, 1024
_CPU_CHUNK_LOGITS, _ACCELERATOR_CHUNK_LOGITS = 1 << 23, 1 << 25
_PROPORTIONAL = 1e-5  # the relative difference that a few roundings in the caller's loss may make

# From some rows' log-probabilities to their weights in the loss, up to a factor that all share.
Weighting = Callable[[Tensor], Tensor]


class TokenScores(NamedTuple):
    """Each has the target's shape, and is 0 where that is -100. The first two have gradients."""

    log_probs: Tensor  # of the targets
    entropy: Tensor
    log_sum_sq_probs: Tensor
    mean_logits: Tensor
    is_top1: Tensor  # bool: whether the target is the argmax


class _Plan(NamedTuple):
    backend: Any
    dtype: torch.dtype  # of the products
    chunk_rows: int
    wanted: list[bool]  # the gradients of the input, the weight and the bias
    keeps_chunks: bool
    weighting: Weighting | None

    @property
    def scale(self) -> float:
        """What the logits' gradient is multiplied by before it is rounded."""
        return SCALED_BOUND if self.dtype == torch.float16 else 1.0


@disable_dynamo
def token_scores(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weighting: Weighting | None = None,
) -> TokenScores:
    """Score ``target`` under the softmax of ``F.linear(input, linear_weight, linear_bias)``.

    Shapes and dtypes are as for ``linear_cross_entropy``, and all tensors must be ordinary ones.
    ``weighting`` changes only the speed: backward checks it, which on a GPU takes a host sync.
    """
    with outside_modes():
        labels = None, IGNORED, "none", 0.0
        operands = linear_operands(input, linear_weight, target, linear_bias, *labels)
        rows, targets, layer = operands.input, operands.target, operands[1:3]
        # On a CPU, finding the rows that are not ignored needs no host sync.
        picked = (targets != IGNORED).nonzero()[:, 0] if rows.is_cpu else None
        if picked is not None:
            rows, targets = _with_usual_count(rows, targets, picked, linear_weight, operands.dtype)
        plan = _plan(rows, *layer, operands.dtype, weighting)
        *scores, is_top1 = _TokenScores.apply(rows, *layer, targets, plan)  # type: ignore[no-untyped-call]
        scores.append(is_top1.bool())
        if picked is not None:
            scores = [
                each.new_zeros(target.numel()).index_copy(0, picked, each[: len(picked)])
                for each in scores
            ]
        return TokenScores._make(each.view(target.shape) for each in scores)


def _with_usual_count(
    rows: Tensor, targets: Tensor, picked: Tensor, weight: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The picked rows, and then ignored ones, so that oneDNN sees few distinct shapes."""
    last = len(picked) % (most := _chunk_rows(weight))
    is_onednn = dtype == torch.bfloat16 or prefers_onednn(last, *weight.shape)
    padding = min(padded_size(last), most) - last if is_onednn else 0
    if len(picked) == len(rows) and not padding:
        return rows, targets
    return rows[F.pad(picked, (0, padding))], F.pad(targets[picked], (0, padding), value=IGNORED)


def _plan(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    weighting: Weighting | None,
) -> _Plan:
    features, wanted = weight.shape[1], [needs_grad(t) for t in (input, weight, bias)]
    keeps_chunks = wanted[1] and len(input) * dtype.itemsize <= features * 4
    if keeps_chunks or not any(wanted[1:]):
        weighting = None
    chunk_rows = _chunk_rows(weight, weighting is not None)
    probe = functools.partial(_probe, dtype=dtype, device=input.device)
    backend = BACKENDS.choose((input, weight, bias), probe, ("token_scores", dtype))
    return _Plan(backend, dtype, chunk_rows, wanted, keeps_chunks, weighting)


def _chunk_rows(weight: Tensor, sums_in_forward: bool = False) -> int:
    """With no weighting, the same with and without gradients: rounding may depend on a shape."""
    classes, features = weight.shape
    if weight.is_cpu:
        return max(_CPU_LEAST_ROWS, _CPU_CHUNK_LOGITS // classes)
    # With fewer rows than features, adding to the weight's gradient would rival the products.
    least = max(_ACCELERATOR_LEAST_ROWS, features * sums_in_forward)
    return max(least, _ACCELERATOR_CHUNK_LOGITS // classes)


def _probe(backend: Any, dtype: torch.dtype, device: torch.device) -> Tensors:
    logits = probe_values(4, 2503, seed=0, device=device, dtype=dtype) * 4
    target = torch.tensor([0, IGNORED, 1250, 2502], device=device)
    logits[2, 1250] = 20
    scores = backend.scores(logits, labels := _labels(target))
    return [*scores, backend.backward(logits, labels, scores[:2], scores.new_ones(()), None)]


def _labels(target: Tensor) -> Labels:
    return Labels(target, None, IGNORED, 0.0, "none")


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Any:
        *tensors, ctx.plan = operands
        scores, grad_input, ctx.early = BACKENDS.run(ctx.plan.backend, _forward, *operands)
        ctx.save_for_backward(*tensors, scores, grad_input)
        ctx.set_materialize_grads(False)
        outputs = [each.clone() for each in scores[2:]]
        ctx.mark_non_differentiable(*outputs[2:])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> Any:
        *tensors, scores, grad_input = ctx.saved_tensors
        # It is as large as the weight, so it is scaled in place. A second backward does without it.
        early, ctx.early = ctx.early, None
        if upstream is None and grad_entropy is None:
            return (None,) * 5
        upstream = torch.zeros_like(scores[0]) if upstream is None else upstream
        with outside_modes(), without_autocast(scores.device):
            if grad_entropy is not None or needs_torch_ops(upstream):
                return *_by_autograd(tensors, upstream, grad_entropy, ctx.plan), None, None
            # The saved gradients are those of the losses, which are minus the log-probabilities.
            upstream = -upstream.where(tensors[3] != IGNORED, 0)
            if grad_input is not None:
                grad_input = grad_input * (upstream / ctx.plan.scale)[:, None]
            grads: Tensors = None, None
            if any(ctx.plan.wanted[1:]):
                arguments = *tensors, ctx.plan, scores, early, upstream
                grads = BACKENDS.run(ctx.plan.backend, _layer_gradients, *arguments)
        return grad_input, *grads, None, None


def _chunks(input: Tensor, target: Tensor, plan: _Plan) -> Iterator[tuple[slice, Tensor, Labels]]:
    for start in range(0, len(input), plan.chunk_rows):
        labels = _labels(target[chunk := slice(start, start + plan.chunk_rows)])
        # NaN in an ignored row would otherwise reach the weight's gradient as 0 * NaN.
        yield chunk, input[chunk].to(plan.dtype).where(labels.counted[:, None], 0), labels


def _forward(
    backend: Any, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, plan: _Plan
) -> tuple[Tensor, Tensor | None, Any]:
    """The scores, the input's gradient for an upstream of ``plan.scale``, and the layer's share."""
    dtype = sum_dtype(input, weight, bias)
    scores = input.new_empty(SCORES, len(input), dtype=dtype)
    grad_input = input.new_empty(input.shape, dtype=dtype) if plan.wanted[0] else None
    sums, kept = LayerGradients(weight, bias, plan.wanted[1:]), []
    scale = scores.new_full((), plan.scale)
    with without_autocast(input.device):
        head = head_for(input[:0].to(plan.dtype))(weight, bias, plan.dtype)
        for chunk, rows, labels in _chunks(input, target, plan):
            logits = head.logits(rows)
            scores[:, chunk] = own = backend.scores(logits[:, : len(weight)], labels)
            if plan.wanted[0] or plan.keeps_chunks or plan.weighting:
                logits = logits_gradient(backend, logits, len(weight), labels, own[:2], scale)
            if grad_input is not None:
                grad_input[chunk] = head.input_gradient(logits)
            if plan.keeps_chunks:
                kept.append(logits)
            elif plan.weighting:
                sums.add(logits, rows, plan.weighting(own[2]).where(labels.counted, 0))
            del logits  # the next chunk takes its memory
    return scores, grad_input, kept if plan.keeps_chunks else sums if plan.weighting else None


def _layer_gradients(
    backend: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    plan: _Plan,
    scores: Tensor,
    early: Any,
    upstream: Tensor,
) -> Tensors:
    if isinstance(early, LayerGradients) and plan.weighting:
        foreseen = plan.weighting(scores[2]).where(target != IGNORED, 0)
        factor = upstream.sum() / foreseen.sum()
        if torch.allclose(upstream, foreseen * factor, _PROPORTIONAL, atol=1e-35):
            return early.times(factor / plan.scale)
        early.clear()

    sums, head = LayerGradients(weight, bias, plan.wanted[1:]), None
    scale = scores.new_full((), plan.scale)
    for chunk, rows, labels in _chunks(input, target, plan):
        if isinstance(early, list):
            grad = early.pop(0)
        else:
            head = head or head_for(rows)(weight, bias, plan.dtype)
            normalisers = scores[:2, chunk].contiguous()
            grad = head.logits(rows)
            grad = logits_gradient(backend, grad, len(weight), labels, normalisers, scale)
        sums.add(grad, rows, upstream[chunk])
        del grad
    return sums.times(scale.reciprocal() if plan.scale != 1 else None)


def _by_autograd(
    tensors: list[Any], upstream: Tensor, grad_entropy: Tensor | None, plan: _Plan
) -> Tensors:
    """The gradients in torch's own ops, for an entropy term in the loss or for double backward."""
    input, weight, bias, target = tensors
    dtype = sum_dtype(input, weight, bias)
    layer = [None if each is None else each.to(dtype) for each in (input, weight, bias)]
    for tensor, is_wanted in zip(layer, plan.wanted, strict=True):
        if tensor is not None and is_wanted and not tensor.requires_grad:
            tensor.requires_grad_()  # a copy that was made with gradients off
    second = torch.zeros_like(upstream) if grad_entropy is None else grad_entropy
    grads = torch.stack([upstream, second]).where(target != IGNORED, 0)

    def both(chunk: slice, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = input[chunk].where(target[chunk, None] != IGNORED, 0)
        terms = F.linear(rows, weight, bias).log_softmax(1)
        entropy = -(terms.exp() * terms.clamp(min=torch.finfo(dtype).min)).sum(1)
        return torch.stack([terms.gather(1, target[chunk, None].clamp(min=0))[:, 0], entropy])

    totals: list[Any] = [None] * 3
    for start in range(0, max(1, len(input)), plan.chunk_rows):
        chunk = slice(start, start + plan.chunk_rows)
        own = gradients_by_autograd(functools.partial(both, chunk), layer, grads[:, chunk])
        totals = [b if a is None else a + b for a, b in zip(totals, own, strict=True)]
    return totals
