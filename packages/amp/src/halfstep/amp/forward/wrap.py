"""Makes a module's forward, and its backward, run in a chosen precision."""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.amp.forward.cpu_mode import cpu_mode
from halfstep.amp.forward.error_hints import add_hint
from halfstep.amp.forward.function_mode import backward_mode, forward_mode, keep_fast_paths
from halfstep.amp.forward.inputs import Cast, cast_nested, may_need_cast
from halfstep.amp.forward.large_inputs import (
    describe_overflowing_input,
    forget_inputs,
    remember_inputs,
)
from halfstep.amp.forward.leaves import note_visible
from halfstep.amp.forward.wrapping_order import note_running_wrapper
from halfstep.core.amp_modes import PRECISION
from halfstep.core.subclass import add_override, remove_overrides
from halfstep.core.torch_private import disable_dynamo, tree_leaves

__all__ = [
    "Precision", "backward_in", "check_wrappable", "computing_in", "describe_overflowing_input",
    "drop_redundant_forward", "positional_names", "precision_of", "set_precision", "unwrap",
]  # fmt: skip

_METHODS = ("forward", "generate")


@dataclasses.dataclass(frozen=True)
class Precision:
    """How one module's forward runs."""

    dtype: torch.dtype | None = None  # the 16-bit dtype that its ops compute in
    autocast: bool | None = None  # None leaves autocast as the caller has it
    inputs: torch.dtype | None = None  # floating inputs are cast to this
    outputs: torch.dtype | None = None
    # Given for a model that spans several kinds of device; otherwise looked up at each call.
    device_types: tuple[str, ...] = ()
    # Whether weights were rounded to ``dtype``. If so, all this holds only while some still are.
    rounded: bool = False
    # Whether methods that are set on the instance run inside it. One that is set later does not.
    wraps_instance: bool = dataclasses.field(default=True, compare=False)


def check_wrappable(name: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{name} is a ScriptModule, whose forward cannot be wrapped")


def set_precision(module: nn.Module, precision: Precision) -> None:
    """Wrap forward, replacing an earlier precision. Round the weights first."""
    if precision.rounded and not _has_weights_in(module, precision.dtype):
        precision = dataclasses.replace(precision, rounded=False)  # it has none to lose
    if precision.dtype is not None:
        keep_fast_paths(module)
    if precision.wraps_instance and not _wrap_instance(module):
        precision = dataclasses.replace(precision, wraps_instance=False)
    if not hasattr(type(module), PRECISION):
        add_override(module, _run_in_precision)
    setattr(module, PRECISION, precision)


def unwrap(module: nn.Module) -> None:
    """Give a module back the forward, and if possible the class, that it had."""
    vars(module).pop(PRECISION, None)
    forget_inputs(module)
    _unwrap_instance(module)
    remove_overrides(module, "halfstep.amp")


def precision_of(module: nn.Module) -> Precision | None:
    """How the module's forward runs now. None if as it would unwrapped, as after ``float()``."""
    precision: Precision | None = getattr(module, PRECISION, None)
    if precision is not None and precision.rounded and not _has_weights_in(module, precision.dtype):
        return None
    return precision


@contextlib.contextmanager
def computing_in(precision: Precision, device_types: Sequence[str]) -> Iterator[None]:
    """The context of a wrapped forward, for code around one. It casts no inputs."""
    with contextlib.ExitStack() as contexts:
        for device_type in device_types:
            # A step may be taken inside, and autocast's copies of the weights would outlive it.
            contexts.enter_context(_autocast(precision, device_type, caches=False))
        on_cpu = precision.dtype if "cpu" in device_types else None
        with cpu_mode(on_cpu, precision.autocast), forward_mode(precision.dtype is not None):
            yield


@contextlib.contextmanager
def backward_in(dtype: torch.dtype | None, on_cpu: bool) -> Iterator[None]:
    """The context for the backward pass of a model that computes in ``dtype``."""
    # Inside `computing_in`, autocast would round the gradients of modules that keep fp32.
    with autocast_off(), cpu_mode(dtype if on_cpu else None), backward_mode():
        yield


@contextlib.contextmanager
def autocast_off() -> Iterator[None]:
    with contextlib.ExitStack() as contexts:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            contexts.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _run_in_precision(base: type[nn.Module]) -> dict[str, Any]:
    """Pickled models refer to this function by name."""
    members = {"forward": _in_precision(base, "forward"), PRECISION: None}
    # transformers' generate calls the encoder, and other parts, without going through forward.
    if inspect.isfunction(inspect.getattr_static(base, "generate", None)):
        members["generate"] = _in_precision(base, "generate")
    return members


def _in_precision(base: type[nn.Module], name: str) -> Callable[..., Any]:
    names = positional_names(getattr(base, name))

    @functools.wraps(getattr(base, name))  # trainers read the signature
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _call(self, getattr(base, name), names, (self,), args, kwargs)

    return forward


def _wrap_instance(module: nn.Module) -> bool:
    """A method on the instance, as Accelerate's hooks and TRL set, hides the class's. Is there one?

    A partial, unlike a closure, follows the module into a copy or a pickle.
    """
    _unwrap_instance(module)
    methods = {name: vars(module)[name] for name in _METHODS if callable(vars(module).get(name))}
    for name, method in methods.items():
        wrapper = functools.partial(_call_on_instance, module, method, _names_in(method))
        vars(module)[name] = functools.update_wrapper(wrapper, method, updated=())
    return bool(methods)


def _unwrap_instance(module: nn.Module) -> None:
    for name in vars(module).keys() & _METHODS:
        method = vars(module)[name]
        if isinstance(method, functools.partial) and method.func is _call_on_instance:
            vars(module)[name] = method.args[1]
    drop_redundant_forward(module)


def drop_redundant_forward(module: nn.Module) -> None:
    """Lightning and Accelerate undo a patch by leaving the class's own method on the instance."""
    forward = vars(module).get("forward")
    if inspect.ismethod(forward) and forward == types.MethodType(type(module).forward, module):
        del module.forward


def _call_on_instance(
    module: nn.Module, method: Any, names: Sequence[str], /, *args: Any, **kwargs: Any
) -> Any:
    """Pickled models refer to this function by name."""
    return _call(module, method, names, (), args, kwargs)


def _call(
    module: nn.Module, method: Any, names: Sequence[str], bound: Any, args: Any, kwargs: Any
) -> Any:
    """``method(*bound, *args, **kwargs)`` in the module's precision. ``names`` are of ``args``."""
    precision, cast = precision_of(module), None
    if precision is None:
        forget_inputs(module)
        return method(*bound, *args, **kwargs)
    note_running_wrapper()
    note_visible((args, kwargs))
    if precision.inputs and may_need_cast((*args, *kwargs.values()), precision.inputs):
        prepare = _cast_inputs if torch.compiler.is_compiling() else _cast_inputs_eagerly
        cast, args, kwargs = prepare(module, precision.inputs, names, args, kwargs)
    else:
        forget_inputs(module)
    device_types = precision.device_types or (_device_type(module, (args, kwargs)),)
    try:
        with (  # `computing_in`, in a form that is quicker and that torch.compile can follow
            _autocast(precision, device_types[0]),
            _autocast(precision if len(device_types) > 1 else Precision(), device_types[-1]),
            cpu_mode(precision.dtype if "cpu" in device_types else None, precision.autocast),
            forward_mode(precision.dtype is not None),
        ):
            outputs = method(*bound, *args, **kwargs)
    except RuntimeError as error:
        add_hint(error)
        raise
    finally:
        if cast is not None:
            (Cast.write_back if torch.compiler.is_compiling() else _write_back_eagerly)(cast)
    if precision.outputs is not None:
        outputs = cast_nested(outputs, precision.outputs)
    note_visible(outputs)
    return outputs


def _cast_inputs(
    module: nn.Module, dtype: torch.dtype, names: Sequence[str], args: Any, kwargs: Any
) -> tuple[Cast, Any, Any]:
    cast = Cast(dtype)
    args, kwargs = cast.of_arguments(names, args, kwargs)
    remember_inputs(module, cast)
    return cast, args, kwargs


# After a graph break, torch.compile runs our forward eagerly and compiles each function that it
# calls. In a graph of its own, the write-back would not see the edits that other graphs have made.
_cast_inputs_eagerly = disable_dynamo(_cast_inputs)
_write_back_eagerly = disable_dynamo(Cast.write_back)


def positional_names(method: Callable[..., Any]) -> tuple[str, ...]:
    """Those after ``self``, and before any ``*args``."""
    return _names_in(method)[1:]


def _names_in(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _has_weights_in(module: nn.Module, dtype: torch.dtype | None) -> bool:
    lists_parameters = False
    for param in module.parameters():
        if param.dtype == dtype:
            return True
        lists_parameters = True
    # DataParallel's replicas, and modules inside FSDP, hold their weights as plain attributes.
    return not lists_parameters and any(
        isinstance(value, Tensor) and value.dtype == dtype
        for part in module.modules()
        for value in vars(part).values()
    )


def _device_type(module: nn.Module, inputs: object) -> str:
    for param in module.parameters():
        return param.device.type
    for value in tree_leaves(inputs):  # DataParallel's replicas list no parameters
        if isinstance(value, Tensor):
            return value.device.type
    return "cpu"


def _autocast(
    precision: Precision, device_type: str, caches: bool | None = None
) -> contextlib.AbstractContextManager[Any]:
    if precision.autocast is None or device_type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(device_type, precision.dtype, precision.autocast, caches)
