"""Sends the calls of ``_fp32_calls.py`` and ``_fill_values.py`` to their menders, in a forward.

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

from halfstep.amp import _fp32_calls
from halfstep.amp._fill_values import MENDERS_BY_NAME
from halfstep.amp._fp32_calls import MENDERS
from halfstep.amp._inputs import cast_nested
from halfstep.core.amp_modes import outside_function_mode
from halfstep.core.subclass import add_override
from halfstep.core.tensors import HALF_DTYPES
from halfstep.core.torch_private import current_function_mode, pop_function_mode, tree_leaves

# Any function mode turns off these modules' fast inference path, which nested tensors need.
_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
# These write to other operands than their first, or to gradients.
_HAVE_EFFECTS = ("batch_norm", "instance_norm", "backward", "grad", "__set__")


def forward_mode(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """The mode, unless it is unwanted or already on."""
    return _FunctionMode() if wanted and not _is_mode_on() else contextlib.nullcontext()


def widening_mode() -> contextlib.AbstractContextManager[Any]:
    """For code outside a forward: a call that refuses 16 bits beside fp32 is repeated in fp32."""
    return contextlib.nullcontext() if _is_mode_on() else _WideningMode()


def is_in_forward() -> bool:
    return type(current_function_mode()) is _FunctionMode


def _is_mode_on() -> bool:
    return isinstance(current_function_mode(), _FunctionMode)


def backward_mode() -> contextlib.AbstractContextManager[Any]:
    """Checkpointing repeats forwards in backward. A mode is slow, so it is on only if needed."""
    return forward_mode(_fp32_calls.has_changed_a_graph)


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


class _FunctionMode(TorchFunctionMode):
    avoidable_by_halfstep = True

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in MENDERS:
            return MENDERS[func](func, *args, **kwargs)
        if (name := getattr(func, "__name__", "")) in MENDERS_BY_NAME:
            return MENDERS_BY_NAME[name](func, *args, **kwargs)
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


class _WideningMode(_FunctionMode):
    """It acts only after a refusal, so it needs no list of ops and changes no call that works."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return super().__torch_function__(func, types, args, kwargs)
        except RuntimeError as error:
            dtype = _common_dtype(getattr(func, "__name__", ""), args, kwargs)
            if dtype is None or isinstance(error, torch.OutOfMemoryError):
                raise
        args, kwargs = cast_nested((args, kwargs), dtype)
        return super().__torch_function__(func, types, args, kwargs)


def _common_dtype(name: str, args: tuple[Any, ...], kwargs: Any) -> torch.dtype | None:
    """None unless the call mixes dtypes, and a cast would lose none of its writes."""
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    is_mixed = torch.float32 in dtypes and dtypes <= {torch.float32, *HALF_DTYPES}
    if not is_mixed or len(dtypes) == 1 or kwargs.get("out") is not None or name in _HAVE_EFFECTS:
        return None
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return args[0].dtype if args and getattr(args[0], "dtype", None) in dtypes else None
    return torch.float32


def _edge(tensor: Tensor) -> GradientEdge:
    tensor.retain_grad()  # as torch does for each of ``inputs``
    return get_gradient_edge(tensor)
