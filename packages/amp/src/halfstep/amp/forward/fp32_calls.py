"""Overrides for the few calls of torch that would fail or overflow in 16 bits.

Each takes torch's function and its arguments, and returns its result.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.amp.forward import cpu_mode
from halfstep.amp.forward.leaves import note_visible
from halfstep.amp.forward.lookups import LOOKUPS
from halfstep.amp.forward.tensor_hooks import on_true_gradient
from halfstep.core.op import is_exporting
from halfstep.core.tensors import widened, without_autocast
from halfstep.core.torch_private import is_transforming

Function = Callable[..., Tensor]

_FP16_MAX = torch.finfo(torch.float16).max
_WIDE_RANGE = "pow square exp expm1 cosh sinh sum nansum cumsum norm reciprocal rsqrt"

# Whether a call has saved other tensors for backward than torch would have, or taken another
# constant. Only then does gradient checkpointing need the overrides when it repeats a forward.
has_changed_a_graph = False


def note_changed_graph() -> None:
    global has_changed_a_graph
    has_changed_a_graph = True


def _binary_cross_entropy(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Under autocast torch runs this loss in fp32 on a CPU, but raises an error on CUDA."""
    if input.is_cuda and _is_autocast(input):
        return _graph_in_fp32(func, input, *args, **kwargs)
    return func(input, *args, **kwargs)


def _norm(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's kernels take input and weights of one dtype."""
    dtypes = [value.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if all(dtype == input.dtype for dtype in dtypes) or _mix_is_served(input, dtypes[0]):
        return func(input, *args, **kwargs)
    return _graph_in_fp32(func, input, *args, **kwargs).to(input.dtype)


def _mix_is_served(input: Tensor, weight_dtype: torch.dtype) -> bool:
    if is_exporting():  # other runtimes take one dtype only
        return False
    if not input.is_cpu:
        return input.is_meta or _is_autocast(input)
    if input.dtype != torch.float32:  # the CPU's kernels take fp32 weights beside 16-bit values
        return weight_dtype == torch.float32
    # fp32 values beside 16-bit weights: `cpu_mode` widens those weights, if it is active.
    return not (torch.compiler.is_compiling() or cpu_mode.can_do_without(weight_dtype))


def _wide_range(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's autocast runs these in fp32. The CPU's does not, so one that overflows is repeated."""
    result = func(*args, **kwargs)
    if type(result) is not Tensor or result.dtype != torch.float16 or not result.is_cpu:
        return result
    if torch.compiler.is_compiling() or is_transforming() or not _is_autocast(result):
        return result
    if kwargs.get("dtype") or kwargs.get("out") is not None or not _has_inf(result):
        return result
    if any(isinstance(value, Tensor) and _has_inf(value) for value in args):
        return result
    return _graph_in_fp32(func, *args, **kwargs)


def _has_inf(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and bool(tensor.detach().isinf().any())


def _nll_loss(
    func: Function, input: Tensor, target: Tensor, weight: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """CUDA sums the targets' weights in fp16. If that overflows, every gradient becomes zero."""
    may_overflow = target.numel() > _FP16_MAX if weight is None else weight.dtype == input.dtype
    if may_overflow and input.is_cuda and _is_plain_fp16(input) and not target.is_floating_point():
        return _graph_in_fp32(func, input, target, weight, *args, **kwargs).to(input.dtype)
    return func(input, target, weight, *args, **kwargs)


def _cross_entropy(
    func: Function, input: Tensor, target: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    loss = _nll_loss(func, input, target, *args, **kwargs)
    smoothing = args[5] if len(args) > 5 else kwargs.get("label_smoothing", 0)
    if smoothing > 0 or target.is_floating_point():
        return _value_in_fp32(loss, func, input, target, *args, **kwargs)
    return loss


def _linear_cross_entropy(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    loss = func(*args, **kwargs)
    if kwargs.get("label_smoothing", 0) > 0:
        return _value_in_fp32(loss, func, *args, **kwargs)
    return loss


def _graph_in_fp32(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    note_changed_graph()
    return _in_fp32(func, *args, **kwargs)


def _value_in_fp32(loss: Tensor, func: Function, *args: Any, **kwargs: Any) -> Tensor:
    """Recompute a loss whose fp16 sum may have overflowed. Its gradient was right, and stays."""
    if not _is_plain_fp16(loss):
        return loss
    if torch.compiler.is_compiling():  # the extra ops may change what compiled code saves
        note_changed_graph()
    elif loss.is_cpu and loss.detach().isfinite().all():
        return loss
    with torch.no_grad():
        value = _in_fp32(func, *args, **kwargs).to(loss.dtype)
    replaced: Tensor = _WithValue.apply(loss, value)  # type: ignore[no-untyped-call]
    return replaced


class _WithValue(torch.autograd.Function):
    """The second tensor's value, with the first one's gradient. It saves nothing."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """torch.func requires this method."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _in_fp32(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    kwargs = {name: widened(value) for name, value in kwargs.items()}
    with without_autocast(first.device):
        return func(*map(widened, args), **kwargs)


def _is_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type)


def _is_plain_fp16(tensor: Tensor) -> bool:
    """Under autocast, torch takes these sums in fp32 by itself."""
    return tensor.dtype == torch.float16 and not (tensor.is_meta or _is_autocast(tensor))


def _retain_grad(func: Function, tensor: Tensor) -> Tensor:
    note_visible(tensor)
    return func(tensor)


def _register_hook(func: Function, tensor: Tensor, hook: Any) -> Any:
    return func(tensor, hook if torch.compiler.is_compiling() else on_true_gradient(hook))


FP32_OVERRIDES: dict[Any, Function] = {
    F.binary_cross_entropy: _binary_cross_entropy,
    F.layer_norm: _norm,
    F.group_norm: _norm,
    torch.layer_norm: _norm,
    torch.group_norm: _norm,
    Tensor.register_hook: _register_hook,
    Tensor.retain_grad: _retain_grad,
    **LOOKUPS,
    F.nll_loss: _nll_loss,
    F.cross_entropy: _cross_entropy,
}
for name in _WIDE_RANGE.split():
    FP32_OVERRIDES |= {getattr(owner, name): _wide_range for owner in (torch, Tensor)}
FP32_OVERRIDES |= dict.fromkeys(
    (Tensor.__pow__, Tensor.__rpow__, torch.linalg.norm, torch.linalg.vector_norm), _wide_range
)
if hasattr(F, "linear_cross_entropy"):  # newer than the oldest torch that halfstep runs on
    FP32_OVERRIDES[F.linear_cross_entropy] = _linear_cross_entropy
