"""Lets a 16-bit parameter hold an fp32 gradient, from ``unscale_`` until the step.

torch's own switch for that, ``grad_dtype``, cannot be unset, so it would outlast a later cast.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_GRAD: Any = Tensor.grad


def set_gradient(param: Tensor, grad: Tensor | None) -> None:
    """``param.grad = grad``, whatever their dtypes."""
    if grad is param.grad:
        return
    if grad is None or grad.dtype == param.dtype or _kind(grad) != _kind(param):
        _GRAD.__set__(param, grad)
        return
    values = grad.data
    grad.data = grad.to(param.dtype) if grad.is_sparse else param.data
    _GRAD.__set__(param, grad)  # which checks the dtype only now
    grad.data = values


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.device, tensor.is_floating_point()


class _WithWideGradient(nn.Parameter):
    """Takes a user's ``param.grad = param.grad * mask``."""

    grad: Any = property(_GRAD.__get__, set_gradient, _GRAD.__delete__)


def allow_wide_gradients(params: Iterable[Tensor], allowed: bool) -> None:
    old, new = (nn.Parameter, _WithWideGradient) if allowed else (_WithWideGradient, nn.Parameter)
    for param in params:
        if type(param) is old:
            param.__class__ = new
