"""Lets a program call a model's layers and methods itself, with 16-bit values beside fp32 ones.

Apex's O1 cast in the whole process. Here, an op that refuses such a mix is repeated in fp32.

The wrappers are put on the classes, and act only for marked instances. Anything stored on a layer
would change programs that work: they compare its class, copy it, quantize it and script it.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from apex.amp._amp_state import _amp_state
from halfstep.amp.forward.policy import Cast, WideningMode, is_mode_on
from halfstep.core.amp_modes import is_avoidable
from halfstep.core.subclass import original_class


def widen_outside_forward(model: nn.Module) -> None:
    kinds = set()
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            vars(module)["_halfstep_widens"] = True
            tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            # A torch layer that holds no tensor has nothing to mix with its input.
            if tensors or _package(type(module)) != "torch":
                kinds.add(original_class(module))
    for kind in kinds:
        _wrap(kind, "__call__", vars(kind).get("__call__") or _inherited_call(kind))
        # A framework's base class stays as it is: Lightning compares its methods with the model's.
        for base in kind.__mro__:
            if _package(base) == _package(kind) != "torch":
                for name, member in list(vars(base).items()):
                    if name[0] != "_" and not hasattr(nn.Module, name):
                        _wrap(base, name, member)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _wrap(kind: type, name: str, member: object) -> None:
    if inspect.isfunction(member) and not is_avoidable(member):
        setattr(kind, name, _widening(member))


def _inherited_call(kind: type[nn.Module]) -> Callable[..., Any]:
    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up at each call, since tracers replace nn.Module's.
        return super(kind, self).__call__(*args, **kwargs)  # type: ignore[misc]

    return __call__


def _widening(method: Callable[..., Any]) -> Callable[..., Any]:
    acts, widened = _acts_for, _call_widened

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return widened(method, args, kwargs) if args and acts(args[0]) else method(*args, **kwargs)

    # TorchScript reads the wrapped source with the wrapper's globals, and torch.compile keeps its
    # graphs by code object. So each wrapper gets the method's globals, and a code of its own.
    code, names = wrapper.__code__.replace(co_name=method.__name__), method.__globals__
    own = functools.wraps(method)(types.FunctionType(code, names, closure=wrapper.__closure__))
    vars(own)["avoidable_by_halfstep"] = True
    return own


def _acts_for(module: Any) -> bool:
    if torch.compiler.is_compiling() or "_halfstep_widens" not in getattr(module, "__dict__", ()):
        return False
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return False
    return not _amp_state.casts_disabled and (isinstance(module, nn.RNNBase) or not is_mode_on())


def _call_widened(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if isinstance(args[0], nn.RNNBase):  # it checks its input before it calls any op
        dtype = cast(Tensor, args[0].weight_ih_l0).dtype
        args, kwargs = Cast(dtype).of_arguments((), args, kwargs)
    with WideningMode():
        return method(*args, **kwargs)
