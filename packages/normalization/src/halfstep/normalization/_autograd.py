"""Connects the backends to autograd."""

from typing import Any

import torch
from torch import Tensor

from halfstep.core._backend_mode import Backend
from halfstep.core._composite import (
    differentiate,
    direct_apply,
    needs_composite,
    needs_composite_backward,
    needs_grad,
)
from halfstep.core.tensors import in_memory
from halfstep.normalization import _composite, _registered
from halfstep.normalization._backends import BACKENDS, choose
from halfstep.normalization._operands import Operands


def norm(operands: Operands) -> Tensor:
    tensors = operands[:4]
    if needs_composite(*tensors):
        return _composite.norm(operands)
    if torch.compiler.is_compiling():
        return _registered.norm(operands)
    backend = choose(operands)
    if needs_grad(*tensors):
        return _apply_norm(*tensors, operands, backend)
    return BACKENDS.run(backend, lambda module: module.infer(operands))


class Norm(torch.autograd.Function):
    """Saves the operands and two floats per row; the dropout mask is drawn again in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        operands: Operands,
        backend: Backend,
    ) -> Tensor:
        output, stats = BACKENDS.run(backend, lambda module: module.forward(operands))
        ctx.save_for_backward(input, residual, weight, bias, operands.seed, stats)
        ctx.settings, ctx.backend = operands[5:], backend
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, seed, stats = ctx.saved_tensors

        def operands(*tensors: Tensor | None) -> Operands:
            return Operands._make((*tensors, seed, *ctx.settings))

        if needs_composite_backward(grad):
            grads = differentiate(lambda *views: _composite.norm(operands(*views)), tensors, grad)
            return *grads, None, None
        _, residual_grad, weight_grad, bias_grad, *_ = ctx.needs_input_grad
        arguments = (operands(*tensors), stats, in_memory(grad), weight_grad, bias_grad)
        result = BACKENDS.run(ctx.backend, lambda module: module.backward(*arguments))
        if residual_grad and result.residual is None:
            result = result._replace(residual=result.input)
        return *result, None, None


_apply_norm = direct_apply(Norm)
