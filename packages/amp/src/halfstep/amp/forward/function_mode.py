"""Inside a forward, sends torch's calls to the overrides in fp32_calls.py and fill_values.py.

They are composed of other ops, or refused above the dispatcher's modes, so only a function mode
sees them whole.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from halfstep.amp.forward import fp32_calls
from halfstep.amp.forward.fill_values import FP32_OVERRIDES_BY_NAME
from halfstep.amp.forward.fp32_calls import FP32_OVERRIDES
from halfstep.core.amp_modes import outside_function_mode
from halfstep.core.subclass import add_override
from halfstep.core.torch_private import current_function_mode, pop_function_mode

# Any function mode turns off these modules' fast inference path, which nested tensors need.
_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def forward_mode(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """The mode, unless it is unwanted or already on."""
    return FunctionMode() if wanted and not is_mode_on() else contextlib.nullcontext()


def is_mode_on() -> bool:
    return isinstance(current_function_mode(), FunctionMode)


def backward_mode() -> contextlib.AbstractContextManager[Any]:
    """Checkpointing repeats forwards in backward. A mode is slow, so it is on only if needed."""
    return forward_mode(fp32_calls.has_changed_a_graph)


def keep_fast_paths(module: nn.Module) -> None:
    if isinstance(module, _HAVE_FAST_PATHS):
        add_override(module, _infer_outside_the_mode, innermost=True)
    else:
        for child in module.children():
            keep_fast_paths(child)


def _infer_outside_the_mode(base: type[nn.Module]) -> dict[str, Any]:
    """Pickled models refer to this function by name."""
    outside = outside_function_mode(base.forward)

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (base.forward if self.training else outside)(self, *args, **kwargs)

    return {"forward": forward}


class FunctionMode(TorchFunctionMode):
    avoidable_by_halfstep = True

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in FP32_OVERRIDES:
            return FP32_OVERRIDES[func](func, *args, **kwargs)
        if (name := getattr(func, "__name__", "")) in FP32_OVERRIDES_BY_NAME:
            return FP32_OVERRIDES_BY_NAME[name](func, *args, **kwargs)
        if func is Tensor.backward and type(args[0]) is Tensor and args[0].requires_grad:
            return self._backward(*args, **kwargs)
        return func(*args, **kwargs)

    def _backward(self, loss: Tensor, gradient: Tensor | None, inputs: Any, **options: Any) -> None:
        """Run backward under this mode. It stays on only if we pass graph edges, not tensors."""
        if inputs is not None:
            inputs = [inputs] if isinstance(inputs, (Tensor, GradientEdge)) else inputs
            given = inputs.values() if isinstance(inputs, dict) else inputs
            inputs = [_edge(input) if isinstance(input, Tensor) else input for input in given]
        with contextlib.ExitStack() as modes:
            while current_function_mode():  # take the others off, as Tensor.backward does
                modes.enter_context(pop_function_mode())
            modes.enter_context(self)
            torch.autograd.backward(get_gradient_edge(loss), gradient, inputs=inputs, **options)


def _edge(tensor: Tensor) -> GradientEdge:
    tensor.retain_grad()  # as torch does for each of ``inputs``
    return get_gradient_edge(tensor)
