"""Lazy tensors, for logits that are computed only if they are read."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.op import gradients_by_autograd
from halfstep.core.torch_private import (
    converting_copy,
    direct_apply,
    disable_dynamo,
    tree_leaves,
    tree_map_only,
    wrapper_tensor,
)
from halfstep.models.layers.frozen import FrozenWeights, StaleOutputError

_aten = torch.ops.aten
# DDP and the trainers apply these to every output, whether or not they read it.
_ALIASES = (_aten.detach.default, _aten.alias.default)
_COPIES = (_aten.clone.default, converting_copy)
# The calls that expose a tensor's gradient.
_OBSERVERS = {
    Tensor.register_hook, Tensor.retain_grad, Tensor.backward, torch.autograd.backward,
    torch.autograd.grad,
}  # fmt: skip

_LAZY_FORWARDS = 2  # a loop's variable keeps its outputs into the next forward

Compute = Callable[..., Tensor]

_unread: "weakref.WeakSet[_Value]" = weakref.WeakSet()


def deferred(
    compute: Compute,
    activations: Sequence[Tensor],
    weights: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    copies: dict[int, Tensor] | None = None,
    for_gradient: Callable[[Tensor], Compute] | None = None,
    name: str = "logits",
) -> Tensor:
    """A tensor that runs ``compute(*activations, *weights)`` when it is first read.

    The result must be contiguous. ``compute`` runs under the present autocast and random state, on
    copies of the weights, so an optimizer's step in between changes nothing. Large frozen ones
    are shared instead, and reading raises if one has changed. Gradients flow as through any tensor.

    Args:
        copies: copies of weights that were already made, by each weight's ``id``. It adds its own.
        for_gradient: given the gradient, returns a cheaper ``compute`` for backward to use.
        name: tells apart the outputs of one forward that start with the same weight.
    """
    device, copies = activations[0].device, {} if copies is None else copies
    _compute_old_values(model := (id((*weights, None)[0]), name))
    frozen = FrozenWeights([weight for weight in weights if id(weight) not in copies])
    if missing := [w for w in weights if id(w) not in copies and id(w) not in frozen.aliases]:
        with torch.no_grad():  # one launch
            copies.update(zip(map(id, missing), torch._foreach_mul(missing, 1), strict=True))
    kept, replay = (
        [*map(Tensor.detach, activations), *map((copies | frozen.aliases).get, map(id, weights))],
        _capture_state(device),
    )

    def value() -> Any:
        frozen.check(name)
        return replay(compute, *kept)

    tensor = DeferredTensor(_Value(value, model), shape, dtype, device)
    choose = for_gradient or (lambda grad: compute)
    return _defer([tensor], replay, choose, *activations, *weights)


def through_logits(
    loss: Tensor, logits: Tensor, redo: Callable[..., Sequence[Tensor]], *tensors: Tensor
) -> Tensor:
    """Attach ``loss`` to the deferred ``logits`` in the graph, as if it was computed from them.

    Its gradient passes through them if they have a hook or ``retain_grad``, or if autograd is asked
    for their gradient. ``redo(*tensors)`` then recomputes the loss and ordinary logits.
    """
    assert isinstance(logits, DeferredTensor)
    recipe = logits.observers, _capture_state(loss.device), redo, tensors
    return _ThroughLogits.apply(loss, logits, recipe)  # type: ignore[no-any-return,no-untyped-call]


def _capture_state(device: torch.device) -> Callable[..., Any]:
    """Capture the autocast and RNG state. Returns a function that calls another under them."""
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    gpus = [device] if device.type == "cuda" else []
    state, gpu_states = torch.get_rng_state(), [*map(torch.cuda.get_rng_state, gpus)]

    def call(function: Callable[..., Any], *tensors: Tensor) -> Any:
        with torch.random.fork_rng(gpus), torch.autocast(device.type, *autocast, False):
            torch.set_rng_state(state)
            for gpu, gpu_state in zip(gpus, gpu_states, strict=True):
                torch.cuda.set_rng_state(gpu_state, gpu)
            return function(*tensors)

    return call


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], replay: Any, choose: Any, *tensors: Any) -> Any:
        ctx.replay, ctx.choose = replay, choose
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        compute = functools.partial(ctx.replay, ctx.choose(grad))
        return None, None, None, *gradients_by_autograd(compute, ctx.saved_tensors, grad)


_defer = direct_apply(_Defer)


class _ThroughLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, recipe: Any) -> Tensor:
        ctx.observers, ctx.replay, ctx.redo, tensors = recipe
        ctx.save_for_backward(*tensors)
        return loss.clone()  # a view could not be divided in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.observers:
            return grad, None, None
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            loss, logits = ctx.replay(ctx.redo, *ctx.saved_tensors)
        return None, *torch.autograd.grad(loss, logits, grad, True, create_graph), None


class _Value:
    """The lazily computed value that a deferred tensor and its aliases share."""

    def __init__(self, state: Callable[[], Tensor] | Tensor, model: Hashable = None) -> None:
        self.state = state  # how to compute the tensor, and later that tensor
        self.model, self.age = model, 0  # which output of which model, and its forwards since
        if model is not None:
            _unread.add(self)

    def read(self) -> Tensor:
        if not isinstance(state := self.state, Tensor):
            # A first read under inference_mode must not make a tensor that autograd refuses later.
            with _outside_inference(), torch.no_grad():
                state = disable_dynamo(state)()
            self.state = state  # which frees the copies of the weights
            _unread.discard(self)
        return state


def _compute_old_values(model: Hashable) -> None:
    """An unread value holds a copy of the weights, so a list of past logits must not stay lazy."""
    for value in [value for value in _unread if value.model == model]:
        value.age += 1
        if value.age > _LAZY_FORWARDS:
            _unread.discard(value)
            with contextlib.suppress(StaleOutputError):  # which is for whoever reads it to see
                value.read()


def _outside_inference() -> contextlib.AbstractContextManager[Any]:
    """Leave inference mode, only if it is on: ``inference_mode(False)`` also enables autograd."""
    inferring = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inferring else contextlib.nullcontext()


class DeferredTensor(Tensor):
    """A tensor that is computed when first read. Aliases and copies made earlier stay lazy."""

    value: _Value
    observers: set[Any]  # those that have been called on it

    def __new__(
        cls, value: _Value, shape: Any, dtype: Any, device: Any, *layout: Any
    ) -> "DeferredTensor":
        with _outside_inference():  # autograd refuses an inference tensor as another's alias
            tensor: DeferredTensor = wrapper_tensor(cls, shape, *layout, dtype=dtype, device=device)
        tensor.value, tensor.observers = value, set()
        return tensor

    def __init__(self, *arguments: Any) -> None:
        """Ignore the arguments of ``__new__``, which ``Tensor.__init__`` would reject."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OBSERVERS and not (
            func is Tensor.register_hook and _ignores_gradient(args[-1])
        ):
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, cls):
                    each.observers.add(func)
        return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and not isinstance(compute := first.value.state, Tensor):
            like = first.shape, kwargs.get("dtype") or first.dtype, first.device
            if func in _ALIASES or (func is _aten.view.default and tuple(args[1]) == first.shape):
                return cls(first.value, *like)
            if func in _COPIES and kwargs.keys() <= {"dtype"}:
                return cls(_Value(lambda: compute().to(like[1]), first.value.model), *like)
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


def _ignores_gradient(hook: Any) -> bool:
    """Whether this hook is FSDP's or the FLOP counter's, which never read the gradient."""
    if getattr(hook, "__module__", None) == "torch.autograd.graph" and inspect.isfunction(hook):
        hook = inspect.getclosurevars(hook).nonlocals.get("fn")  # of register_multi_grad_hook
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return origin.startswith(("torch.distributed.", "torch.utils.module_tracker"))


def _holding(tensor: Tensor) -> DeferredTensor:
    layout = tensor.stride(), tensor.storage_offset()
    return DeferredTensor(_Value(tensor), tensor.shape, tensor.dtype, tensor.device, *layout)


def _on_the_value(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.computed, name)(*args, **kwargs)


# These read a tensor's memory without dispatching an op.
for _name in ("numpy", "tolist", "data_ptr", "untyped_storage", "__dlpack__"):
    setattr(DeferredTensor, _name, _on_the_value(_name))
