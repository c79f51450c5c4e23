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

from halfstep.core._tensor_lists import local_shard

Direction = Literal["forward", "backward"]


@dataclasses.dataclass
class OverflowReport:
    """True once inf or NaN has been seen. Print it for the finding and its cure."""

    module: str | None = None  # as in named_modules(), where the model itself is ""
    direction: Direction | None = None
    largest_input: float | None = None  # the largest finite magnitude that entered the module
    lower_scale_helps: bool = False
    message: str = "No inf or NaN was seen."

    def __bool__(self) -> bool:
        return self.module is not None

    def __str__(self) -> str:
        return self.message


@contextlib.contextmanager
def find_overflow(model: nn.Module) -> Iterator[OverflowReport]:
    """Name the first module whose forward or backward produces inf or NaN.

    Every value that enters or leaves a module is checked, and so is every gradient that an op of
    backward computes. That waits for the device each time, so use it on one batch, not on a run.
    Results are unchanged. Pass the model itself, not its ``torch.compile`` wrapper.

    Example::

        with find_overflow(model) as report:
            mp.backward(model(**batch).loss)
        print(report)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    with contextlib.ExitStack() as hooks:
        yield _Watcher(model, hooks).report


class _Watcher:
    def __init__(self, model: nn.Module, hooks: contextlib.ExitStack) -> None:
        self.report = OverflowReport()
        self._hooks = hooks
        self._modules = dict(model.named_modules())
        self._running: list[tuple[str, float]] = []  # open forwards, each with its largest input
        self._largest_gradients: dict[str, float] = {}
        for name, module in self._modules.items():
            enter, leave = (functools.partial(hook, name) for hook in (self._enter, self._leave))
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            for param in module.parameters(recurse=False):
                if param.requires_grad:
                    check = functools.partial(self._check_sum, name)
                    hooks.enter_context(param.register_post_accumulate_grad_hook(check))

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = list(_tensors((args, kwargs)))
        caller = self._running[-1] if self._running else None
        self._running.append((name, _largest(inputs)))
        self._claim(inputs, None if caller is None else caller[0])
        if self.report or not _has_overflowed(inputs, masks_pass=True):
            return
        if caller is None:
            finding = f"The inputs of {self._title(name)} already hold inf or NaN."
            self._record(name, "forward", _largest(inputs), f"{finding} Check the data.")
        else:  # the caller's own code made it, between two submodules
            self._blame_forward(*caller)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not self._running or self._running[-1][0] != name:
            return  # an earlier hook raised before _enter ran
        _, largest = self._running.pop()
        outputs = list(_tensors(output))
        self._claim(outputs, name)
        # -inf is taken for a mask, unless it comes out of a layer with weights and nothing inside.
        is_layer = not any(module.children()) and any(True for _ in module.parameters())
        if not self.report and _has_overflowed(outputs, masks_pass=not is_layer):
            self._blame_forward(name, largest)

    def _claim(self, tensors: list[Tensor], name: str | None) -> None:
        """Assign to a module the ops behind these tensors that belong to none yet.

        Hooks on ops, unlike a module's backward hooks, allow in-place ops and any kind of output.
        """
        pending: list[Node | None] = [tensor.grad_fn for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is None or not node.next_functions:
                continue
            marks: dict[object, bool] = node.metadata  # type: ignore[assignment]
            if self in marks:
                continue
            marks[self] = True
            if name is not None:
                self._hooks.enter_context(
                    node.register_hook(functools.partial(self._check_op, name))
                )
            pending += (following for following, _ in node.next_functions)

    def _check_op(self, name: str, computed: Any, received: Any) -> None:
        if self.report:
            return
        incoming = list(_tensors(received))
        largest = self._largest_gradients.setdefault(name, _largest(incoming))
        if _has_overflowed(incoming):
            finding = (
                f"The gradient held inf or NaN when it reached {self._title(name)}: it came from "
                "the loss, or from adding up branches. If the loss itself is finite, a lower loss "
                "scale can help."
            )
            self._record(name, "backward", largest, finding)
        elif _has_overflowed(list(_tensors(computed))):
            self._blame_backward(name, largest)

    def _check_sum(self, name: str, param: Tensor) -> None:
        if not self.report and _has_overflowed(list(_tensors(param.grad))):
            self._blame_backward(name, self._largest_gradients.get(name, 0.0))

    def _blame_forward(self, name: str, largest: float) -> None:
        if _has_overflowed(list(_tensors(list(self._modules[name].parameters(recurse=False))))):
            cure = "its own weights hold inf or NaN, so go back to a checkpoint"
        else:
            cure = "use dtype=torch.bfloat16"
            cure += f", or keep it in fp32 with keep_fp32=[{name!r}]" if name else ""
        finding = (
            f"The forward of {self._title(name)} produced inf or NaN, from inputs up to "
            f"{largest:.4g}. A lower loss scale cannot help: {cure}."
        )
        self._record(name, "forward", largest, finding)

    def _blame_backward(self, name: str, largest: float) -> None:
        finding = (
            f"The backward of {self._title(name)} produced inf or NaN, from gradients up to "
            f"{largest:.4g}. A lower loss scale can help, and a dynamic one gets there by itself."
        )
        self._record(name, "backward", largest, finding)

    def _record(self, name: str, direction: Direction, largest: float, message: str) -> None:
        report = self.report
        report.module, report.direction, report.largest_input = name, direction, largest
        report.lower_scale_helps, report.message = direction == "backward", message

    def _title(self, name: str) -> str:
        return f"{repr(name) if name else 'the model'} ({type(self._modules[name]).__name__})"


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
            values = values._values() if values.is_sparse else values.values()
        if values.numel():
            yield values


def _has_overflowed(tensors: list[Tensor], masks_pass: bool = False) -> bool:
    return not all(
        (values < math.inf if masks_pass else values.isfinite()).all()
        for values in _values(tensors)
    )


def _largest(tensors: list[Tensor]) -> float:
    magnitudes = (torch.nan_to_num(values, 0, 0, 0).abs().max() for values in _values(tensors))
    return max((magnitude.item() for magnitude in magnitudes), default=0.0)
