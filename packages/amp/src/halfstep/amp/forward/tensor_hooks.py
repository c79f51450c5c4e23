"""Shows a user's ``tensor.register_hook`` the true gradient during a scaled backward pass."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from halfstep.core.tensors import moved, widened
from halfstep.core.torch_private import tensor_hooks

Hook = Callable[[Tensor], Any]

# The hooks of torch and halfstep, such as FSDP's, do not depend on the scale. That of a cached loss
# in sentence-transformers backpropagates what it is given, which must therefore keep the scale.
_SEE_THE_SCALE = ("torch.distributed", "halfstep.", "sentence_transformers.")

_scales: list[Tensor] = []  # of the pass that is running, if there is one


class _OnTrueGradient:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def __call__(self, grad: Tensor) -> Any:
        if not _scales or grad is None:
            return self.hook(grad)
        scale = moved(_scales[-1], grad.device)
        true = widened(grad) / scale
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
