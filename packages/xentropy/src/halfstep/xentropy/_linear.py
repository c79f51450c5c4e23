"""A linear layer and cross-entropy, one chunk of rows at a time, on any backend.

For a sum or mean, backward brings only one more number. So the gradients are worked out in forward,
while each chunk of logits exists, and kept in fp32 until that number scales them. That takes three
matrix products, as the unfused ops do. Unreduced losses take a fourth, to compute the logits again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core._backend_mode import Backend
from halfstep.core.chunks import row_chunks
from halfstep.core.cpu_matmul import add_matmul_, padded_size, prefers_onednn
from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.xentropy._backends import BACKENDS, use_of
from halfstep.xentropy._operands import Labels

# On a CPU, the allocator reuses buffers of this many floats instead of mapping new pages.
_CPU_CHUNK_LOGITS = 15 << 19
_CPU_LEAST_ROWS = 128
_ACCELERATOR_CHUNK_LOGITS = 1 << 25

# The logits' gradients are lifted to this bound before they are rounded to fp16. No loss scale that
# stays clear of overflow would protect them better.
_LIFTED_BOUND = 2.0**15


class Layer(NamedTuple):
    input: Tensor  # rows by features
    weight: Tensor  # classes by features
    bias: Tensor | None


Gradients = list[Tensor | None]  # in the order of Layer; None where not wanted


def product_dtype(layer: Layer) -> torch.dtype:
    """What the matrices are multiplied in: 16 bits only where products can come out in fp32."""
    input, wide = layer.input, sum_dtype(*layer)
    if input.device.type != "cuda" or torch.version.cuda is None or wide == torch.float64:
        return wide
    dtype = input.dtype if input.dtype == layer.weight.dtype else wide
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(input.device)[0] < 8:
        return wide
    return dtype


def choose(layer: Layer, labels: Labels, dtype: torch.dtype) -> Backend:
    """The kernels read logits in the products' ``dtype``, which under autocast no operand has."""
    return BACKENDS.choose(*layer, use=use_of(dtype, labels))


def forward(
    backend: Backend, layer: Layer, labels: Labels, dtype: torch.dtype, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Gradients]:
    """The loss, then a factor and the wanted gradients that it turns into the loss's."""
    ones = layer.input.new_ones(len(layer.input), dtype=sum_dtype(*layer))
    lift = _lift(ones, labels, dtype)
    losses, grads = _sweep(backend, layer, labels, dtype, ones * lift, wanted)
    if labels.reduction == "none":
        return losses, lift.reciprocal(), grads
    loss, share = BACKENDS.run(backend, lambda module: module.total(losses, labels))
    return loss, share / lift, grads


def backward_unreduced(
    backend: Backend,
    layer: Layer,
    labels: Labels,
    dtype: torch.dtype,
    upstream: Tensor,
    wanted: Sequence[bool],
) -> Gradients:
    lift = _lift(upstream, labels, dtype)
    _, grads = _sweep(backend, layer, labels, dtype, upstream * lift, wanted)
    return scale_and_round(grads, lift.reciprocal(), layer)


def scale_and_round(grads: Sequence[Tensor | None], factor: Tensor, layer: Layer) -> Gradients:
    """Give each gradient its tensor's dtype, with no second fp32 copy on the way."""
    rounded = empty_gradients(layer, [grad is not None for grad in grads])
    for grad, out in zip(grads, rounded, strict=True):
        if grad is not None and out is not None:
            for rows in row_chunks(grad) if grad.dim() == 2 else [slice(None)]:
                torch.mul(grad[rows], factor, out=out[rows])
    return rounded


def empty_gradients(
    layer: Layer, wanted: Sequence[bool], dtype: torch.dtype | None = None
) -> Gradients:
    return [
        tensor.new_empty(tensor.shape, dtype=dtype) if is_wanted and tensor is not None else None
        for tensor, is_wanted in zip(layer, wanted, strict=True)
    ]


def _lift(upstream: Tensor, labels: Labels, dtype: torch.dtype) -> Tensor:
    if dtype != torch.float16 or not len(upstream):
        return upstream.new_ones(())
    bound = upstream.abs().max()
    if labels.weight is not None:
        bound = bound * labels.weight.abs().max()
    return _LIFTED_BOUND / bound.clamp(min=1e-30)


def _sweep(
    backend: Backend,
    layer: Layer,
    labels: Labels,
    dtype: torch.dtype,
    upstream: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor, Gradients]:
    """Each row's loss, and the gradients of ``sum(upstream * losses)`` in at least fp32."""
    if layer.input.device.type != "cpu":
        return _sweep_all(backend, layer, labels, dtype, upstream, wanted)

    # On a CPU, finding the rows that count waits for no device.
    rows = labels.counted.nonzero().squeeze(1)
    padding = _padding_rows(len(rows), layer.weight)
    if len(rows) == len(layer.input) and not padding:
        return _sweep_all(backend, layer, labels, dtype, upstream, wanted)
    picked = torch.nn.functional.pad(rows, (0, padding))
    picked_layer, picked_labels = layer._replace(input=layer.input[picked]), labels.of_rows(picked)
    picked_labels.target[len(rows) :] = labels.ignore_index
    losses, grads = _sweep_all(
        backend, picked_layer, picked_labels, dtype, upstream[picked], wanted
    )

    def spread(values: Tensor) -> Tensor:
        whole = values.new_zeros(len(layer.input), *values.shape[1:])
        return whole.index_copy_(0, rows, values[: len(rows)])

    return spread(losses), [None if grads[0] is None else spread(grads[0]), *grads[1:]]


def _sweep_all(
    backend: Backend,
    layer: Layer,
    labels: Labels,
    dtype: torch.dtype,
    upstream: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor, Gradients]:
    losses = torch.empty_like(upstream)
    grad_input, grad_weight, grad_bias = grads = empty_gradients(layer, wanted, losses.dtype)
    if grad_weight is not None and not len(losses):
        grad_weight.zero_()
    if grad_bias is not None:
        grad_bias.zero_()
    weight = layer.weight.to(dtype)
    bias = None if layer.bias is None else layer.bias.to(dtype)

    def sweep_chunk(rows: slice) -> None:
        chunk = labels.of_rows(rows)
        # NaN in an ignored row would otherwise reach the weight's gradient as 0 * NaN.
        input = layer.input[rows].to(dtype).where(chunk.counted[:, None], 0)
        logits = _logits(input, weight, bias)
        losses[rows], normalisers = BACKENDS.run(
            backend, lambda module: module.forward(logits, chunk)
        )
        if not any(wanted):
            return
        arguments = (logits, chunk, normalisers, upstream[rows], None)
        grad = BACKENDS.run(backend, lambda module: module.backward(*arguments))
        if grad_input is not None:
            _multiply_into(grad_input[rows], grad, weight, add=False)
        if grad_weight is not None:
            _multiply_into(grad_weight, grad.t(), input, add=rows.start > 0)
        if grad_bias is not None:
            grad_bias.add_(grad.sum(0, dtype=grad_bias.dtype))

    with without_autocast(losses.device):
        for rows in _logit_chunks(layer):
            sweep_chunk(rows)
    return losses, grads


def _logits(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not input.is_cpu:
        return torch.nn.functional.linear(input, weight, bias)
    logits = input.new_empty(len(input), len(weight))
    if bias is not None:
        logits.copy_(bias)
    return add_matmul_(logits, input, weight.t(), beta=int(bias is not None))


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    if left.dtype == out.dtype:
        add_matmul_(out, left, right, beta=int(add))
    elif add:
        torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
    else:
        torch.mm(left, right, out_dtype=out.dtype, out=out)


def _logit_chunks(layer: Layer) -> list[slice]:
    rows, most = len(layer.input), _chunk_rows(layer.weight)
    return [slice(start, min(start + most, rows)) for start in range(0, rows, most)]


def _chunk_rows(weight: Tensor) -> int:
    classes, features = weight.shape
    if weight.device.type == "cpu":
        return max(_CPU_LEAST_ROWS, _CPU_CHUNK_LOGITS // classes)
    # With fewer rows than features, adding to the weight's gradient would rival the products.
    return max(1, features, _ACCELERATOR_CHUNK_LOGITS // classes)


def _padding_rows(rows: int, weight: Tensor) -> int:
    """How many ignored rows give the last chunk one of a few sizes, where oneDNN multiplies it."""
    most = _chunk_rows(weight)
    last = rows % most
    return min(padded_size(last), most) - last if prefers_onednn(last, *weight.shape) else 0
