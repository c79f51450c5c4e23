"""Runs in fp32 the few calls of torch that mixed precision would make fail or overflow.

A model that trains in fp32, or at O2 on a CPU, must not stop at them on a GPU. They are composed
of other ops or refused above the dispatcher's modes, so only a function mode sees them whole.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from halfstep.core._tensor_lists import HALF_DTYPES, widened

_FP16_MAX = torch.finfo(torch.float16).max

# Gradient checkpointing repeats a forward during backward, and must widen the same calls. A mode
# slows down all Python that runs in backward, so it is used there only once that can matter.
_has_widened = False


def forward_mode(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    return _FunctionMode() if wanted else contextlib.nullcontext()


def backward_mode() -> contextlib.AbstractContextManager[Any]:
    return forward_mode(_has_widened)


class _FunctionMode(TorchFunctionMode):
    _halfstep_avoidable = True

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _NEEDS_FP32 and _NEEDS_FP32[func](*args, **kwargs):
            return _in_fp32(func, *args, **kwargs)
        if func is Tensor.backward and type(args[0]) is Tensor and args[0].requires_grad:
            return self._backward(*args, **kwargs)
        return func(*args, **kwargs)

    def _backward(self, loss: Tensor, gradient: Tensor | None, inputs: Any, **options: Any) -> None:
        """torch takes a mode off for a call on tensors, but not for one on their edges."""
        if inputs is not None:
            inputs = [inputs] if isinstance(inputs, (Tensor, GradientEdge)) else inputs
            given = inputs.values() if isinstance(inputs, dict) else inputs
            inputs = [_edge(input) if isinstance(input, Tensor) else input for input in given]
        with self:
            torch.autograd.backward(get_gradient_edge(loss), gradient, inputs=inputs, **options)


def _edge(tensor: Tensor) -> GradientEdge:
    tensor.retain_grad()  # as torch does for each of ``inputs``
    return get_gradient_edge(tensor)


def _in_fp32(func: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The result has the dtype that it would have had: fp32 under autocast, else the input's."""
    global _has_widened
    if not torch.compiler.is_compiling():
        _has_widened = True
    kwargs = {name: widened(value) for name, value in kwargs.items()}
    with torch.autocast(input.device.type, enabled=False):
        result = func(widened(input), *map(widened, args), **kwargs)
    return result if _is_autocast(input) else result.to(input.dtype)


def _is_autocast(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)


def _autocast_refuses(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    """CUDA's autocast raises for binary cross-entropy, where the CPU's widens it."""
    return input.is_cuda and _is_autocast(input)


def _mixes_dtypes(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    """torch's norms take one dtype, except under CUDA's autocast and for 16-bit CPU values."""
    is_served = input.dtype in HALF_DTYPES if input.is_cpu else _is_autocast(input)
    if is_served or input.is_meta:
        return False
    weights = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    return any(weight.dtype != input.dtype for weight in weights)


def _total_weight_may_overflow(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *args: Any, **kwargs: Any
) -> bool:
    """It is kept in fp16, and as inf it makes every gradient zero. ``cpu_mode`` mends a CPU's."""
    if input.dtype != torch.float16 or not input.is_cuda or _is_autocast(input):
        return False
    return weight is not None or target.numel() > _FP16_MAX


def _loss_may_overflow(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Smoothed and soft targets have torch add up all log-probabilities in fp16."""
    if input.dtype != torch.float16 or input.is_meta or _is_autocast(input):
        return False
    smoothing = args[5] if len(args) > 5 else kwargs.get("label_smoothing", 0)
    sums_all = smoothing > 0 or target.is_floating_point()
    return sums_all or _total_weight_may_overflow(input, target, *args, **kwargs)


_NEEDS_FP32: dict[Any, Callable[..., bool]] = {
    F.binary_cross_entropy: _autocast_refuses,
    F.layer_norm: _mixes_dtypes,
    F.group_norm: _mixes_dtypes,
    torch.layer_norm: _mixes_dtypes,
    torch.group_norm: _mixes_dtypes,
    F.nll_loss: _total_weight_may_overflow,
    F.cross_entropy: _loss_may_overflow,
}
