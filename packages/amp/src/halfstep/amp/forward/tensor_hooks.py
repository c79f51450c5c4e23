"""Shows a user's ``tensor.register_hook`` the true gradient during a scaled backward pass."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halfstep.core.tensors import moved, widened
from halfstep.core.torch_private import tensor_hooks

Hook = Callable[[Tensor], Any]

# These hooks, such as FSDP's or a cached loss's, are right at any scale, and quicker unwrapped.
_SEE_THE_SCALE = ("torch.distributed", "halfstep.", "sentence_transformers.")

_scales: list[Tensor] = []  # of the pass that is running, if there is one


class _ScalingBackward(TorchFunctionMode):
    """Scales a pass that a hook starts, as a gradient cache does: it adds to scaled gradients."""

    def __init__(self) -> None:
        super().__init__()
        self._depth, self._has_own_gradients = len(_scales), False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if len(_scales) == self._depth:  # or else it is a pass of halfstep's, with its own scale
            if func is Tensor.backward:
                kwargs["gradient"] = _scaled(args[0], kwargs.get("gradient"))
            elif func is torch.autograd.backward:
                grads = kwargs.get("grad_tensors")
                grads = [grads] * len(args[0]) if grads is None or torch.is_tensor(grads) else grads
                kwargs["grad_tensors"] = [*map(_scaled, args[0], grads)]
            elif func is torch.autograd.grad:
                self._has_own_gradients = True
            elif self._has_own_gradients and getattr(func, "__self__", None) is Tensor.grad:
                raise RuntimeError(
                    "a hook used .grad after torch.autograd.grad, but .grad holds scaled values "
                    "until backward ends. Call backward() in the hook instead, or train in bf16"
                )
        return func(*args, **kwargs)


def _scaled(root: Tensor, grad: Tensor | None) -> Tensor | None:
    if grad is None and root.numel() != 1:  # let torch raise its error
        return None
    grad = torch.ones_like(root) if grad is None else grad
    return torch.mul(widened(grad), moved(_scales[-1], grad.device))


class _OnTrueGradient:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def __call__(self, grad: Tensor) -> Any:
        if not _scales or grad is None:
            return self.hook(grad)
        scale = moved(_scales[-1], grad.device)
        true = widened(grad) / scale
        with _ScalingBackward():
            result = self.hook(true)
        scaled = ((true if result is None else result) * scale).to(grad.dtype)
        return scaled + grad * 0  # clamping must not hide an overflow


def on_true_gradient(hook: Hook) -> Hook:
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return hook if module.startswith(_SEE_THE_SCALE) else _OnTrueGradient(hook)


def wrap_hooks_of(tensors: Iterable[Tensor]) -> None:
    for hooks in filter(None, map(tensor_hooks, tensors)):
        for key, hook in hooks.items():
            hooks[key] = on_true_gradient(hook)


@contextlib.contextmanager
def hooks_unscaled_by(scale: Tensor) -> Iterator[None]:
    _scales.append(scale)
    try:
        yield
    finally:
        _scales.pop()
