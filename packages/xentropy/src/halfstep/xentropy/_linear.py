"""A linear layer and cross-entropy, one chunk of rows at a time, on any backend.

For a sum or mean, the upstream gradient is a scalar. So the gradients are computed in forward,
while each chunk of logits exists, and kept in fp32 until backward scales them. That takes three
matrix products, as the unfused ops do. Unreduced losses take a fourth, to compute the logits again.

With few rows, the weight's gradient is kept as its two factors, which are then smaller than it.
Backward multiplies them, and so writes that gradient only once.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.chunks import row_chunks
from halfstep.core.cpu.cpu_matmul import padded_size, prefers_onednn
from halfstep.core.cpu.half_matmul import has_matrix_hardware
from halfstep.core.op import Tensors, contiguous, define_op, empty_like
from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.xentropy import _cuda
from halfstep.xentropy._head import Head, head_for
from halfstep.xentropy._operands import Labels
from halfstep.xentropy.op import BACKENDS, Operands, composite, empty_loss, probe

# On a CPU, the allocator reuses buffers of this many floats instead of mapping new pages.
_CPU_CHUNK_LOGITS = 15 << 19
_CPU_LEAST_ROWS = 128
_ACCELERATOR_CHUNK_LOGITS = 1 << 25

# Before the logits' gradients are rounded to fp16, they are scaled so that the largest possible one
# has this value. That preserves small ones as well as any loss scale could.
SCALED_BOUND = 2.0**15


class LinearOperands(NamedTuple):
    """The linear layer's operands and options, then the fields of Labels."""

    input: Tensor  # rows by features
    linear_weight: Tensor  # classes by features
    linear_bias: Tensor | None
    dtype: torch.dtype  # from `product_dtype`
    wanted: list[bool]  # which of the layer's three gradients to compute
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    smoothing: float
    reduction: str

    @property
    def labels(self) -> Labels:
        return Labels._make(self[5:])


class _Gradients(NamedTuple):
    """The layer's wanted gradients, in at least fp32."""

    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    # In place of `weight`, which is then `logits.T @ layer_input`.
    logits: Tensor | None = None
    layer_input: Tensor | None = None


def product_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype of the matmuls: 16 bits only on hardware for them, and if nothing underflows.

    fp16 needs products with an fp32 output for that, which only a GPU has.
    """
    wide = sum_dtype(input, weight, bias)
    is_gpu = input.is_cuda and torch.version.cuda is not None
    if not (is_gpu or input.is_cpu) or wide == torch.float64:
        return wide
    dtype = input.dtype if input.dtype == weight.dtype else wide
    if torch.is_autocast_enabled(kind := input.device.type):
        dtype = torch.get_autocast_dtype(kind)
    if input.is_cpu:
        return dtype if dtype == torch.bfloat16 and has_matrix_hardware(dtype) else wide
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(input.device)[0] < 8:
        return wide
    return dtype


def _composite(operands: LinearOperands) -> Tensor:
    dtype, labels = sum_dtype(*operands[:3]), operands.labels
    input = operands.input.to(dtype).where(labels.counted[:, None], 0)
    bias = None if operands.linear_bias is None else operands.linear_bias.to(dtype)
    with without_autocast(input.device):
        return composite(Operands(F.linear(input, operands.linear_weight.to(dtype), bias), *labels))


def _forward(backend: Any, operands: LinearOperands, may_factor: bool = False) -> Tensors:
    """The loss, a factor, and the wanted gradients, which backward multiplies by that factor."""
    scale = _gradient_scale(operands)
    upstream = scale.expand(operands.input.shape[0])
    losses, grads = _losses_and_grads(backend, operands, upstream, may_factor)
    saved = grads if may_factor else grads[:3]
    if operands.reduction == "none":
        return losses, scale.reciprocal(), *saved
    loss, share = backend.total(losses, operands.labels)
    return loss, share / scale, *saved


def _backward(
    backend: Any, operands: LinearOperands, saved: Any, upstream: Tensor, wanted: list[bool]
) -> Tensors:
    if operands.reduction == "none":
        scale = _gradient_scale(operands, upstream)
        operands = operands._replace(wanted=wanted)
        _, grads = _losses_and_grads(backend, operands, upstream * scale, may_factor=True)
        factor = scale.reciprocal()
    else:
        factor, grads = saved[0] * upstream, _Gradients(*saved[1:])
    input, weight, bias = (
        _scaled(grad, factor, like) if is_wanted and grad is not None and like is not None else None
        for grad, like, is_wanted in zip(grads[:3], operands[:3], wanted, strict=True)
    )
    if wanted[1] and grads.logits is not None and grads.layer_input is not None:
        with without_autocast(factor.device):
            weight = head_for(grads.logits).scaled_weight_gradient(
                grads.logits, grads.layer_input, factor, operands.linear_weight
            )
    return input, weight, bias


def _scaled(grad: Tensor, factor: Tensor, like: Tensor) -> Tensor:
    """``grad * factor`` in the dtype of ``like``, with no second fp32 copy on the way."""
    out = like.new_empty(like.shape)
    if not (grad.is_cpu and grad.dim() == 2):
        return torch.mul(grad, factor, out=out)
    for rows in row_chunks(grad):
        torch.mul(grad[rows], factor, out=out[rows])
    return out


def _empty_outputs(operands: LinearOperands) -> Tensors:
    loss = empty_loss(operands.labels, sum_dtype(*operands[:3]))
    return loss, loss.new_empty(()), *empty_like(operands, operands.wanted, loss.dtype)


def _gradient_scale(operands: LinearOperands, upstream: Tensor | None = None) -> Tensor:
    """What to multiply the losses' gradients by. With no ``upstream``, those are ones."""
    is_fp16 = operands.dtype == torch.float16
    scale = operands.input.new_full(
        (), SCALED_BOUND if is_fp16 else 1, dtype=sum_dtype(*operands[:3])
    )
    bounds = [each for each in (upstream, operands.weight) if each is not None and each.numel()]
    if not (is_fp16 and bounds):
        return scale
    bound = functools.reduce(torch.mul, (each.abs().max() for each in bounds))
    return scale / bound.clamp(min=1e-30)


def _losses_and_grads(
    backend: Any, operands: LinearOperands, upstream: Tensor, may_factor: bool
) -> tuple[Tensor, _Gradients]:
    """Each row's loss, and the gradients of ``sum(upstream * losses)``."""
    input = operands.input
    if not input.is_cpu:
        return _on_all_rows(backend, operands, upstream, may_factor)

    # On a CPU, finding the rows that are not ignored needs no host sync.
    rows = operands.labels.counted.nonzero().squeeze(1)
    padding = _padding_rows(len(rows), operands)
    if len(rows) == len(input) and not padding:
        return _on_all_rows(backend, operands, upstream, may_factor)
    picked = F.pad(rows, (0, padding))
    operands = operands._replace(input=input[picked], target=operands.target[picked])
    operands.target[len(rows) :] = operands.ignore_index
    losses, grads = _on_all_rows(backend, operands, upstream[picked], may_factor)

    def spread(values: Tensor) -> Tensor:
        whole = values.new_zeros(len(input), *values.shape[1:])
        return whole.index_copy_(0, rows, values[: len(rows)])

    return spread(losses), grads._replace(
        input=None if grads.input is None else spread(grads.input)
    )


def _on_all_rows(
    backend: Any, operands: LinearOperands, upstream: Tensor, may_factor: bool
) -> tuple[Tensor, _Gradients]:
    input, weight, bias, dtype, (wants_input, wants_weight, wants_bias) = operands[:5]
    if not input.shape[0]:
        grads = empty_like(operands, operands.wanted, upstream.dtype)
        zeros = [None if grad is None else grad.zero_() for grad in grads]
        return upstream.new_empty(0), _Gradients(*zeros)
    input, classes, step = input.to(dtype), weight.shape[0], _chunk_rows(operands)
    head, labels = head_for(input)(weight, bias, dtype), operands.labels
    chunks = [(input, labels.target, upstream)]
    if input.shape[0] > step:
        chunks = [*zip(*(whole.split(step) for whole in chunks[0]), strict=True)]
    is_smaller = input.shape[0] * input.itemsize <= weight.shape[1] * upstream.itemsize
    losses, grad_inputs = [], []
    grad_weight = grad_bias = None
    factors: tuple[Tensor, ...] = ()
    with without_autocast(input.device):
        for rows, target, own_upstream in chunks:
            chunk = labels._replace(target=target)
            # NaN in an ignored row would otherwise reach the weight's gradient as 0 * NaN.
            rows = rows.where(chunk.counted[:, None], 0)
            needed = own_upstream if any(operands.wanted) else None
            own_losses, grad = _through_logits(backend, head, rows, chunk, classes, needed)
            losses.append(own_losses)
            if wants_input:
                grad_inputs.append(head.input_gradient(grad))
            if wants_weight and may_factor and is_smaller and len(chunks) == 1:
                factors = grad, rows
            elif wants_weight:
                grad_weight = head.weight_gradient(grad, rows, grad_weight)
            if wants_bias:
                sums = grad.sum(0, dtype=upstream.dtype)
                grad_bias = sums if grad_bias is None else grad_bias.add_(sums)
            del grad  # the next chunk takes its memory
    unpadded = (None if grad is None else grad[:classes] for grad in (grad_weight, grad_bias))
    grad_input = _joined(grad_inputs) if wants_input else None
    return _joined(losses), _Gradients(grad_input, *unpadded, *factors)


def _through_logits(
    backend: Any, head: Head, input: Tensor, labels: Labels, classes: int, upstream: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A chunk's losses, and the gradient of its padded logits. With no ``upstream``, the logits."""
    padded = head.logits(input)
    losses, normalisers = backend.forward(padded[:, :classes], labels)
    if upstream is None:
        return losses, padded
    return losses, logits_gradient(backend, padded, classes, labels, normalisers, upstream)


def logits_gradient(
    backend: Any,
    padded: Tensor,
    classes: int,
    labels: Labels,
    normalisers: Tensor,
    upstream: Tensor,
) -> Tensor:
    """The gradient of a chunk's padded logits. It may overwrite them."""
    # The CUDA kernel reads through the read-only cache, so it may not overwrite the logits.
    grad = torch.empty_like(padded) if backend.backward is _cuda.backward else padded
    if grad.shape[1] > classes:
        grad[:, classes:].zero_()
    backend.backward(padded[:, :classes], labels, normalisers, upstream, None, grad[:, :classes])
    return grad


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _chunk_rows(operands: LinearOperands) -> int:
    """With fewer rows than features, adding to the weight's gradient would rival the products."""
    classes, features = operands.linear_weight.shape
    if operands.input.is_cpu:
        return max(_CPU_LEAST_ROWS, features * operands.wanted[1], _CPU_CHUNK_LOGITS // classes)
    return max(1, features, _ACCELERATOR_CHUNK_LOGITS // classes)


def _padding_rows(rows: int, operands: LinearOperands) -> int:
    """How many ignored rows to add to the last chunk, so that oneDNN sees few distinct shapes."""
    most, shape = _chunk_rows(operands), operands.linear_weight.shape
    last = rows % most
    is_onednn = operands.dtype == torch.bfloat16 or prefers_onednn(last, *shape)
    return min(padded_size(last), most) - last if is_onednn else 0


LINEAR_CROSS_ENTROPY = define_op(
    name="linear_cross_entropy",
    operands=LinearOperands,
    differentiable=3,
    backends=BACKENDS,
    composite=_composite,
    empty_outputs=_empty_outputs,
    saved_count=4,
    # The kernels read logits in the dtype of the products, which under autocast no operand has.
    probe=lambda backend, like: probe(backend, like.dtype, like.labels),
    forward=_forward,
    eager_forward=functools.partial(_forward, may_factor=True),
    backward=_backward,
    laid_out=lambda o: LinearOperands._make((*o[:5], *contiguous(o.labels))),
)
