"""The norms as registered ops, which ``torch.compile`` keeps whole. Eager calls skip their cost."""

from typing import Any

import torch
from torch import Tensor

from halfstep.core._registration import note_source
from halfstep.core.tensors import sum_dtype
from halfstep.normalization._backends import BACKENDS, choose
from halfstep.normalization._operands import Gradients, Operands, empty_gradients, empty_outputs

note_source(__file__, __name__)

_OPERANDS = (
    "Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? seed, "
    "SymInt width, float eps, float p, bool centered"
)


def norm(operands: Operands) -> Tensor:
    output: Tensor = _forward(*operands)[0]
    return output


@torch.library.custom_op(
    "halfstep::norm", mutates_args=(), schema=f"({_OPERANDS}) -> (Tensor, Tensor)"
)
def _forward(*fields: Any) -> tuple[Tensor, Tensor]:
    operands = _operands(fields)
    return BACKENDS.run(choose(operands), lambda module: module.forward(operands))


@torch.library.custom_op(
    "halfstep::norm_backward",
    mutates_args=(),
    schema=f"(Tensor stats, Tensor grad, bool weight_grad, bool bias_grad, {_OPERANDS})"
    " -> Tensor[]",
)
def _backward(
    stats: Tensor, grad: Tensor, weight_grad: bool, bias_grad: bool, *fields: Any
) -> list[Tensor]:
    operands = _operands(fields)
    arguments = (operands, stats, grad.contiguous(), weight_grad, bias_grad)
    backend = choose(operands)
    return _present(BACKENDS.run(backend, lambda module: module.backward(*arguments)))


@_forward.register_fake
def _forward_shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    return empty_outputs(_operands(fields), sum_dtype(*fields[:4]))


@_backward.register_fake
def _backward_shapes(
    stats: Tensor, grad: Tensor, weight_grad: bool, bias_grad: bool, *fields: Any
) -> list[Tensor]:
    return _present(empty_gradients(_operands(fields), weight_grad, bias_grad))


def _operands(fields: tuple[Any, ...]) -> Operands:
    return Operands._make(f.contiguous() if isinstance(f, Tensor) else f for f in fields)


def _present(gradients: Gradients) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:5], output[1])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, stats = ctx.saved_tensors
    operands = Operands._make((*tensors, *ctx.settings))
    _, residual_grad, weight_grad, bias_grad, *others = ctx.needs_input_grad
    grads = iter(_backward(stats, grad, weight_grad, bias_grad, *operands))
    input = next(grads)
    residual = next(grads) if operands.residual_has_own_grad else input
    weight = next(grads) if weight_grad else None
    bias = next(grads) if bias_grad else None
    return input, residual if residual_grad else None, weight, bias, *[None] * len(others)


_forward.register_autograd(_differentiate, setup_context=_save)
