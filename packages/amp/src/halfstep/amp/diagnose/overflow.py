"""Finds the module in which inf or NaN first appears."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from halfstep.amp.forward.inputs import Cast
from halfstep.amp.forward.large_inputs import find_large_input
from halfstep.amp.forward.wrap import positional_names, precision_of
from halfstep.core.tensors import local_shard
from halfstep.core.torch_private import stored_values, uncompiled

Direction = Literal["forward", "backward"]


@dataclasses.dataclass
class OverflowReport:
    """True once inf or NaN has been seen. Print it for the finding and its fix."""

    module: str | None = None  # as in named_modules(), where the model itself is ""
    direction: Direction | None = None
    largest_input: float | None = None  # the largest finite magnitude that entered the module
    lower_scale_helps: bool = False
    message: str = "The model's forward did not run inside find_overflow."

    def __bool__(self) -> bool:
        return self.module is not None

    def __str__(self) -> str:
        return self.message


@contextlib.contextmanager
def find_overflow(model: nn.Module) -> Iterator[OverflowReport]:
    """Name the first module whose forward or backward produces inf or NaN.

    Every value that enters or leaves a module is checked, and so is every gradient that an op of
    backward computes. That waits for the device each time, so use it on one batch, not on a run.
    Results are unchanged, except that compiled code runs eagerly inside the block.

    Example::

        with find_overflow(model) as report:
            mp.backward(model(**batch).loss)
        print(report)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    # Compiled code would not call hooks that were added after it was compiled.
    with torch.compiler.set_stance("force_eager"), contextlib.ExitStack() as hooks:
        yield _Watcher(_unwrapped(model), hooks).report


def _unwrapped(model: nn.Module) -> nn.Module:
    """The module whose names ``keep_fp32`` takes."""
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    return model if uncompiled(model) is model else _unwrapped(uncompiled(model))


@dataclasses.dataclass
class _Call:
    """One forward of one module, and its backward."""

    name: str
    largest_input: float
    largest_gradient: float | None = None


class _Watcher:
    def __init__(self, model: nn.Module, hooks: contextlib.ExitStack) -> None:
        self.report = OverflowReport()
        self._hooks = hooks
        self._modules = dict(model.named_modules())
        self._running: list[_Call] = []
        self._in_backward: _Call | None = None  # whose op computed the latest gradient
        self._saw_fp16 = False
        self._mark = object()  # tags ops. With `self` as the tag, a graph would keep the model
        for name, module in self._modules.items():
            if isinstance(module, torch.jit.ScriptModule):
                continue  # it takes no hooks, so it counts as part of its caller
            enter, leave = (functools.partial(hook, name) for hook in (self._enter, self._leave))
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        for param in model.parameters():
            if param.requires_grad and not _has_overflowed(list(_tensors(param.grad))):
                hooks.enter_context(param.register_post_accumulate_grad_hook(self._check_sum))

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.report:
            return
        self.report.message = "No inf or NaN was seen."
        inputs = list(_tensors((args, kwargs)))
        caller = self._running[-1] if self._running else None
        self._running.append(_Call(name, _largest(inputs)))
        self._claim(inputs, caller)
        if not _has_overflowed(inputs, masks_pass=True):
            if found := _large_input(module, args, kwargs):
                self._record(name, "forward", *found)
        elif caller is None:
            finding = f"The inputs of {self._title(name)} already hold inf or NaN."
            self._record(name, "forward", _largest(inputs), f"{finding} Check the data.")
        else:  # the caller's own code made it, between two submodules
            self._blame_forward(caller)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self.report or not self._running or self._running[-1].name != name:
            return  # the last two: another hook raised before `_enter` ran
        call = self._running.pop()
        outputs = list(_tensors(output))
        self._claim(outputs, call)
        # -inf may be an attention mask, but not as the output of a layer such as Linear.
        is_layer = not any(True for _ in module.children()) and bool(list(module.parameters()))
        if _has_overflowed(outputs, masks_pass=not is_layer):
            self._blame_forward(call)

    def _claim(self, tensors: list[Tensor], call: _Call | None) -> None:
        """Watch the backward ops behind these tensors, as part of ``call``, unless already watched.

        Hooks on ops, unlike a module's backward hooks, allow in-place ops and any kind of output.
        """
        self._saw_fp16 |= any(tensor.dtype == torch.float16 for tensor in tensors)
        pending: list[Node | None] = [tensor.grad_fn for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is None or not node.next_functions:
                continue
            marks: dict[object, bool] = node.metadata  # type: ignore[assignment]
            if self._mark in marks:
                continue
            marks[self._mark] = True
            if call is not None:
                check = functools.partial(self._check_op, call)
                self._hooks.enter_context(node.register_hook(check))
            pending += (following for following, _ in node.next_functions)

    def _check_op(self, call: _Call, computed: Any, received: Any) -> None:
        if self.report:
            return
        self._in_backward = call
        incoming = list(_tensors(received))
        if call.largest_gradient is None:
            call.largest_gradient = _largest(incoming)
        if _has_overflowed(incoming):
            finding = (
                f"The gradient held inf or NaN when it reached {self._title(call.name)}: it came "
                "from the loss, or from adding up branches. If the loss itself is finite, a lower "
                "loss scale can help."
            )
            self._record(call.name, "backward", call.largest_gradient, finding)
        elif _has_overflowed(list(_tensors(computed))):
            self._blame_backward(call)

    def _check_sum(self, param: Tensor) -> None:
        """If accumulating into ``param.grad`` overflowed, blame the op that has just run."""
        if not self.report and self._in_backward and _has_overflowed(list(_tensors(param.grad))):
            self._blame_backward(self._in_backward)

    def _blame_forward(self, call: _Call) -> None:
        name = call.name
        if _has_overflowed(list(_tensors(list(self._modules[name].parameters(recurse=False))))):
            fix = "its own weights hold inf or NaN, so go back to a checkpoint"
        elif not self._saw_fp16:
            fix = "no fp16 value was seen, so look for a division by zero, a log or a root"
        else:
            fix = "use dtype=torch.bfloat16"
            fix += f", or keep it in fp32 with keep_fp32=[{name!r}]" if name else ""
        finding = (
            f"The forward of {self._title(name)} produced inf or NaN, from inputs up to "
            f"{call.largest_input:.4g}. A lower loss scale cannot help: {fix}."
        )
        self._record(name, "forward", call.largest_input, finding)

    def _blame_backward(self, call: _Call) -> None:
        largest = call.largest_gradient or 0.0
        finding = (
            f"The backward of {self._title(call.name)} produced inf or NaN, from gradients up to "
            f"{largest:.4g}. A lower loss scale can help, and a dynamic one gets there by itself."
        )
        self._record(call.name, "backward", largest, finding)

    def _record(self, name: str, direction: Direction, largest: float, message: str) -> None:
        report = self.report
        report.module, report.direction, report.largest_input = name, direction, largest
        report.lower_scale_helps, report.message = direction == "backward", message

    def _title(self, name: str) -> str:
        return f"{repr(name) if name else 'the model'} ({type(self._modules[name]).__name__})"


def _large_input(module: nn.Module, args: Any, kwargs: Any) -> tuple[float, str] | None:
    """A hook sees the inputs before the module's forward casts them."""
    precision = precision_of(module)
    if precision is None or precision.inputs is None:
        return None
    cast = Cast(precision.inputs)
    cast.of_arguments(positional_names(type(module).forward), args, kwargs)
    return find_large_input(cast.dtype, [(path, tensor) for path, tensor, _ in cast.tensors])


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _tensors([getattr(value, field.name) for field in dataclasses.fields(value)])


def _values(tensors: list[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        values = local_shard(tensor).detach()
        if values.is_sparse or values.is_nested:
            values = stored_values(values) if values.is_sparse else values.values()
        if values.numel():
            yield values


def _has_overflowed(tensors: list[Tensor], masks_pass: bool = False) -> bool:
    return not all(
        (values < math.inf if masks_pass else values.isfinite()).all()
        for values in _values(tensors)
    )


def _largest(tensors: list[Tensor]) -> float:
    """The largest finite magnitude. Attention masks hold the dtype's lowest value: leave it out."""
    largest = 0.0
    for values in _values(tensors):
        counted = (values > torch.finfo(values.dtype).min) & (values < math.inf)
        largest = max(largest, values.where(counted, 0).abs().max().item())
    return largest
