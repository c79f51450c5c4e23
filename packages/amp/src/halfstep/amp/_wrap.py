"""Makes a module's forward, and its backward, run in a chosen precision."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.amp._cpu_mode import cpu_mode
from halfstep.amp._distributed import note_running_wrapper
from halfstep.amp._function_mode import backward_mode, forward_mode, keep_fast_paths
from halfstep.amp._inputs import LABELS, cast_nested
from halfstep.core.subclass import add_override, remove_overrides
from halfstep.core.torch_private import tree_leaves

_ATTRIBUTE = "_halfstep_precision"


@dataclasses.dataclass(frozen=True)
class Precision:
    """How one module's forward runs."""

    dtype: torch.dtype | None = None  # the 16-bit dtype that its ops compute in
    autocast: bool | None = None  # None leaves autocast as the caller has it
    inputs: torch.dtype | None = None  # floating inputs are cast to this
    outputs: torch.dtype | None = None
    # Given for a model that spans several kinds of device; otherwise looked up at each call.
    device_types: tuple[str, ...] = ()


def check_wrappable(name: str, module: nn.Module, cure: str = "create MixedPrecision") -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{name} is a ScriptModule, whose forward cannot be wrapped")
    if "forward" in vars(module):
        replaced = f"the forward of {name} has been replaced on the instance"
        raise ValueError(f"{replaced}; {cure} before whatever does that")


def set_precision(module: nn.Module, precision: Precision) -> None:
    """Wrap forward, replacing an earlier precision."""
    if precision.dtype is not None:
        keep_fast_paths(module)
    if not hasattr(type(module), _ATTRIBUTE):
        add_override(module, _run_in_precision)
    setattr(module, _ATTRIBUTE, precision)


def unwrap(module: nn.Module) -> None:
    """Give a module back the forward, and if possible the class, that it had."""
    vars(module).pop(_ATTRIBUTE, None)
    remove_overrides(module, "halfstep.amp")


@contextlib.contextmanager
def backward_in(dtype: torch.dtype | None, on_cpu: bool) -> Iterator[None]:
    """The context for the backward pass of a model that computes in ``dtype``."""
    with cpu_mode(dtype if on_cpu else None), backward_mode():
        yield


def _run_in_precision(base: type[nn.Module]) -> dict[str, Any]:
    names = list(inspect.signature(base.forward).parameters)[1:]
    labels_at = names.index(LABELS) if LABELS in names else None

    @functools.wraps(base.forward)  # trainers read the signature
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        precision: Precision | None = getattr(self, _ATTRIBUTE)
        if precision is None:
            return base.forward(self, *args, **kwargs)
        note_running_wrapper()
        if precision.inputs is not None:
            args = tuple(
                value if index == labels_at else cast_nested(value, precision.inputs)
                for index, value in enumerate(args)
            )
            kwargs = cast_nested(kwargs, precision.inputs)
        device_types = precision.device_types or (_device_type(self, (args, kwargs)),)
        with (
            _autocast(precision, device_types[0]),
            _autocast(precision if len(device_types) > 1 else Precision(), device_types[-1]),
            cpu_mode(precision.dtype if "cpu" in device_types else None, precision.autocast),
            forward_mode(precision.dtype is not None),
        ):
            outputs = base.forward(self, *args, **kwargs)
        return outputs if precision.outputs is None else cast_nested(outputs, precision.outputs)

    return {"forward": forward, _ATTRIBUTE: None}


def _device_type(module: nn.Module, inputs: object) -> str:
    for param in module.parameters():
        return param.device.type
    for value in tree_leaves(inputs):  # DataParallel's replicas list no parameters
        if isinstance(value, Tensor):
            return value.device.type
    return "cpu"


def _autocast(precision: Precision, device_type: str) -> contextlib.AbstractContextManager[Any]:
    if precision.autocast is None or device_type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(device_type, precision.dtype, enabled=precision.autocast)
