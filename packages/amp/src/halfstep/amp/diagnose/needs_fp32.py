"""Searches for the few modules that must stay in fp32 for a forward pass not to overflow."""

import contextlib
import copy
import functools
import math
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.amp.forward.policy import Policy, exceeds
from halfstep.amp.forward.wrap import precision_of
from halfstep.amp.forward.wrapping_order import check_order
from halfstep.core.tensors import HALF_DTYPES, is_plain
from halfstep.core.torch_private import TorchDispatchMode, tree_leaves, uncompiled

# An attention mask holds one of these or less. The second counts in fp16, or if the rest is 0.
_MASK, _FP16_LOWEST = -1e9, torch.finfo(torch.float16).min

Event = tuple[str, str, str]  # a module, an op in it, and what that made: "inf", "-inf" or "nan"


def needs_fp32(
    model: nn.Module, compute_loss: Callable[[], Tensor], dtype: torch.dtype = torch.float16
) -> list[str]:
    """The names to pass as ``keep_fp32`` so that forward does not overflow at O1, O2 or O3.

    Call it before MixedPrecision. ``compute_loss`` is run many times, with no gradients, and every
    op is checked, so an overflow is found even if the model goes on to clamp it. The module that
    is to blame is kept in fp32 for the next run, and names that prove needless are dropped at the
    end. The model and the random generators are left as they were::

        names = needs_fp32(model, lambda: model(**batch).loss)
        mp = MixedPrecision(model, optimizer, "O2", keep_fp32=names)
    """
    _check_arguments(model, compute_loss, dtype)
    model = uncompiled(model)
    # Compiled code would hide its ops and modules.
    with torch.compiler.set_stance("force_eager"), torch.no_grad(), _restoring(model, weights=True):
        expected = _run(model, compute_loss, Policy.of_level("O0", dtype), None).events

        def overflow_with(names: list[str]) -> _Overflow | None:
            for level in ("O2", "O1"):
                policy = Policy.of_level(level, dtype, keep_fp32=names)
                if overflow := _run(model, compute_loss, policy, expected).overflow:
                    return overflow
            return None

        uncastable, found = _with_large_weights(model, dtype), list[str]()
        while overflow := overflow_with(uncastable + found):
            found.append(_module_to_keep(model, overflow, uncastable + found, dtype))
        for name in found[:-1]:  # without the last, it has just overflowed
            if not overflow_with(uncastable + [other for other in found if other != name]):
                found.remove(name)
    return [name for name, _ in model.named_modules() if name in uncastable + found]


def _check_arguments(model: nn.Module, compute_loss: object, dtype: torch.dtype) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(compute_loss, nn.Module) or not callable(compute_loss):
        raise TypeError(
            "compute_loss must be a function, such as lambda: model(**batch).loss, "
            f"got {type(compute_loss).__name__}"
        )
    if any(map(precision_of, model.modules())):
        raise ValueError(
            "the model is already wrapped; call needs_fp32 before MixedPrecision, "
            "or after mp.release()"
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("a parameter of the model has no shape yet; run one forward pass first")
    try:
        check_order(model, halves=True)
    except ValueError:
        raise ValueError("call needs_fp32 before DistributedDataParallel or fully_shard") from None


def _with_large_weights(model: nn.Module, dtype: torch.dtype) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if name and any(exceeds(param, dtype) for param in module.parameters(recurse=False))
    ]


class _Overflow(NamedTuple):
    place: str  # in words
    suspects: list[str]  # modules, with the cheapest fix first


def _module_to_keep(
    model: nn.Module, overflow: _Overflow, kept: list[str], dtype: torch.dtype
) -> str:
    in_fp32 = {inner for name in kept for inner in model.get_submodule(name).modules()}
    for name in filter(None, overflow.suspects):
        if model.get_submodule(name) not in in_fp32:
            return name
    other_dtype = "use dtype=torch.bfloat16, " if dtype == torch.float16 else ""
    raise ValueError(
        f"inf or NaN appears in {overflow.place} under {dtype}, and keeping submodules in fp32 "
        f"does not prevent it; {other_dtype}scale the inputs down if they are too large, or move "
        "that code into a submodule"
    )


def _run(
    model: nn.Module,
    compute_loss: Callable[[], Tensor],
    policy: Policy,
    expected: set[Event] | None,
) -> "_Watcher":
    watcher = _Watcher(expected)
    with _restoring(model, weights=False), _forked_generators(model):
        policy.apply(model)
        with contextlib.suppress(_Stop):
            with watcher.watching(model):
                loss = compute_loss()
            if not isinstance(loss, Tensor):
                raise TypeError(f"compute_loss must return a Tensor, got {type(loss).__name__}")
            if not loss.isfinite().all():
                if expected is None:
                    raise ValueError(
                        "the loss is not finite in fp32 either; check the batch and the weights"
                    )
                watcher.stop("the loss", watcher.makers_of([loss]))
    return watcher


class _Stop(BaseException):
    """Ends a run at its first overflow. A model's ``except Exception`` must not catch it."""


class _Watcher(TorchDispatchMode):
    """Looks for inf and NaN other than the ``expected`` ones. Given None, it only lists them."""

    supports_higher_order_operators = True

    def __init__(self, expected: set[Event] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.events: set[Event] = set()
        self.overflow: _Overflow | None = None
        self._expected = expected
        self._running: list[str] = []  # innermost last
        self._leaves: set[str] = set()
        self._makers: dict[int, str] = {}  # by a storage's address, the leaf its values came from

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    continue  # it takes no hooks, so it counts as part of its caller
                if not list(module.children()):
                    self._leaves.add(name)
                enter = functools.partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self:
                yield

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._running.append(name)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        """Native kernels write their results unseen, and fp32 ops can fail on rounded values."""
        outputs = _tensors(output)
        self._judge("forward", _non_finite(map(_range, outputs)) - {"-inf"}, outputs)
        self._running.pop()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, op = kwargs or {}, func.__name__.partition(".")[0]
        if getattr(func, "is_view", False) or "empty" in op or op in ("resize_", "set_"):
            return func(*args, **kwargs)  # it computes nothing, and may expose unwritten memory
        read = args[op in ("copy_", "fill_") :], [v for k, v in kwargs.items() if k != "out"]
        operands = {tensor: _range(tensor) for tensor in _tensors(read)}  # before it edits them
        by_size = sorted(operands, key=lambda tensor: -max(map(abs, operands[tensor])))
        result = func(*args, **kwargs)

        outputs = _tensors(result)
        halves = [tensor for tensor in outputs if tensor.dtype in HALF_DTYPES]
        made = _non_finite(map(_range, outputs if self._expected is None else halves))
        made -= _non_finite(operands.values())
        if made and _has_mask(operands, read):
            made.discard("-inf")
        self._judge(op, made, by_size + _tensors(args[:1]))  # a copy may need a wider destination
        makers = self._current_leaf() or self.makers_of(by_size) or [""]
        self._makers.update(dict.fromkeys(map(_address, outputs), makers[0]))
        return result

    def _judge(self, op: str, made: set[str], sources: list[Tensor]) -> None:
        name = self._running[-1] if self._running else None
        events = {(str(name), op, kind) for kind in made}
        self.events |= events
        if self._expected is not None and events - self._expected:
            owner = "the loss" if name is None else repr(name) if name else "the model's own code"
            # A maker that is kept in fp32 hands on fp32 values, which widens most ops on them.
            suspects = [*self._current_leaf(), *self.makers_of(sources), *self._running[::-1]]
            self.stop(f"{owner} ({op})", suspects)

    def _current_leaf(self) -> list[str]:
        return [name for name in self._running[-1:] if name in self._leaves]

    def makers_of(self, tensors: list[Tensor]) -> list[str]:
        return [name for tensor in tensors if (name := self._makers.get(_address(tensor)))]

    def stop(self, place: str, suspects: list[str]) -> None:
        self.overflow = self.overflow or _Overflow(place, suspects)
        raise _Stop


def _tensors(value: Any) -> list[Tensor]:
    return [
        leaf
        for leaf in tree_leaves(value)
        if _is_dense(leaf) and leaf.is_floating_point() and leaf.itemsize > 1 and leaf.numel()
    ]


def _is_dense(value: Any) -> bool:
    is_ordinary = isinstance(value, Tensor) and is_plain(value) and not value.is_meta
    return is_ordinary and value.layout == torch.strided and not value.is_nested


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _range(tensor: Tensor) -> tuple[float, float]:
    low, high = tensor.aminmax()
    return low.item(), high.item()


def _non_finite(ranges: Any) -> set[str]:
    return {str(end) for ends in ranges for end in ends if not math.isfinite(end)}


def _has_mask(operands: dict[Tensor, tuple[float, float]], arguments: Any) -> bool:
    """Masks become -inf when they are rounded or added up, and that does no harm."""
    numbers = [value for value in tree_leaves(arguments) if isinstance(value, (int, float))]
    return min(numbers, default=0) <= _FP16_LOWEST or any(
        low <= (_FP16_LOWEST if high == 0 or tensor.dtype == torch.float16 else _MASK)
        for tensor, (low, high) in operands.items()
    )


@contextlib.contextmanager
def _restoring(model: nn.Module, weights: bool) -> Iterator[None]:
    """Undo what a policy and a forward do. ``weights`` is for edits of their values: it is slow."""
    modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
    attributes = [value for *_, state in modules for value in state.values()]
    containers = [(v, copy.copy(v)) for v in attributes if type(v) in (dict, OrderedDict, list)]
    others = [*model.buffers(), *(value for value in attributes if isinstance(value, Tensor))]
    params = [(param, param.data, param.grad) for param in model.parameters()]
    edited = filter(_is_dense, model.parameters() if weights else others)
    values = [(tensor, tensor.data, tensor.to("cpu", copy=True)) for tensor in edited]
    try:
        yield
    finally:
        for module, kind, state in modules:
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(state)
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for param, data, grad in params:
            param.data, param.grad = data, grad
        for tensor, data, saved in values:
            tensor.data = data
            if not torch.equal(data, saved := saved.to(data.device)):
                data.copy_(saved)


@contextlib.contextmanager
def _forked_generators(model: nn.Module) -> Iterator[None]:
    """Each run draws the same numbers. LayerDrop and SpecAugment take theirs outside torch."""
    with contextlib.ExitStack() as states:
        states.enter_context(torch.random.fork_rng([]))
        for device in {param.device for param in model.parameters() if not param.is_cpu}:
            states.enter_context(torch.random.fork_rng([device], device_type=device.type))
        states.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            states.callback(numpy.random.set_state, numpy.random.get_state())
        yield
