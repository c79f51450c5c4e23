"""Logits that are computed only if somebody reads them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.cuda import is_capturing
from halfstep.core.torch_private import (
    converting_copy,
    disable_dynamo,
    tree_map_only,
    wrapper_tensor,
)

_aten = torch.ops.aten
# DDP and the trainers do this much to every output, whether or not they read it.
_ALIASES = (_aten.detach.default, _aten.alias.default)
_COPIES = (_aten.clone.default, converting_copy)


def deferred(
    compute: Callable[..., Tensor],
    activations: Sequence[Tensor],
    weights: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """A tensor that runs ``compute(*activations, *weights)`` when it is first read.

    ``compute`` must repeat its result, which is contiguous. It runs under the present autocast, on
    copies of the weights, so an optimizer's step in between changes nothing. Gradients flow as
    through any tensor.
    """
    device = activations[0].device
    if device.type == "meta" or (device.type == "cuda" and is_capturing(device)):
        return compute(*activations, *weights)  # a graph's replay runs no Python
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def repeat(*tensors: Tensor) -> Tensor:
        with torch.autocast(device.type, *autocast, cache_enabled=False):
            return compute(*tensors)

    result: Tensor = _Defer.apply(repeat, shape, dtype, len(activations), *activations, *weights)  # type: ignore[no-untyped-call]
    return result


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, shape: Any, dtype: Any, count: int, *tensors: Any) -> Any:
        ctx.compute = compute
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        kept = [*map(Tensor.detach, tensors[:count]), *map(Tensor.clone, tensors[count:])]
        value = _Value(lambda: compute(*kept))
        return DeferredTensor(value, shape, dtype, tensors[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep apart tensors that were computed from each other.
            views = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            wanted = [view for view in views if view.requires_grad]
            output = ctx.compute(*views)
        grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph))
        return None, None, None, None, *(next(grads) if v.requires_grad else None for v in views)


class _Value:
    """Shared by a deferred tensor and its aliases."""

    def __init__(self, state: Callable[[], Tensor] | Tensor) -> None:
        self.state = state  # how to compute the tensor, and later that tensor

    def read(self) -> Tensor:
        if not isinstance(state := self.state, Tensor):
            # A first read under inference_mode must not make a tensor that autograd refuses later.
            with _outside_inference(), torch.no_grad():
                state = disable_dynamo(state)()
            self.state = state  # which frees the copies of the weights
        return state


def _outside_inference() -> contextlib.AbstractContextManager[Any]:
    """``inference_mode(False)`` also turns autograd on, so it is entered only when needed."""
    inferring = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inferring else contextlib.nullcontext()


class DeferredTensor(Tensor):
    """Ops on it give ordinary tensors, but for aliases and copies that are made before a read."""

    value: _Value

    def __new__(
        cls, value: _Value, shape: Any, dtype: Any, device: Any, *layout: Any
    ) -> "DeferredTensor":
        with _outside_inference():  # autograd refuses an inference tensor as another's alias
            tensor: DeferredTensor = wrapper_tensor(cls, shape, *layout, dtype=dtype, device=device)
        tensor.value = value
        return tensor

    def __init__(self, *arguments: Any) -> None:
        """Tensor's own takes no arguments."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and not isinstance(compute := first.value.state, Tensor):
            like = first.shape, kwargs.get("dtype") or first.dtype, first.device
            if func in _ALIASES or (func is _aten.view.default and tuple(args[1]) == first.shape):
                return cls(first.value, *like)
            if func in _COPIES and kwargs.keys() <= {"dtype"}:
                return cls(_Value(lambda: compute().to(like[1])), *like)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.computed, (args, kwargs))
        if isinstance(first, cls) and torch.Tag.inplace_view in func.tags:  # such as squeeze_
            reshaped = _holding(func(args[0].detach(), *args[1:], **kwargs))
            first.data, first.value = reshaped, reshaped.value
            return first
        return func(*args, **kwargs)

    # With these three, torch.compile takes it as an input, and runs its graph on the value.
    @property
    def computed(self) -> Tensor:
        return self.value.read()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, stride: Any) -> Tensor:
        return _holding(inner["computed"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # type: ignore[no-untyped-call]  # which refuses
        return self.computed.clone().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._ordinary())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def _ordinary(self) -> Tensor:
        """An ordinary tensor on the same memory, which needs a gradient if this one does."""
        return self.computed.detach().requires_grad_(self.requires_grad)


def _holding(tensor: Tensor) -> DeferredTensor:
    layout = tensor.stride(), tensor.storage_offset()
    return DeferredTensor(_Value(tensor), tensor.shape, tensor.dtype, tensor.device, *layout)


def _on_the_value(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.computed, name)(*args, **kwargs)


# These go to a tensor's memory without an op.
for _name in ("numpy", "tolist", "data_ptr", "untyped_storage", "__dlpack__"):
    setattr(DeferredTensor, _name, _on_the_value(_name))
