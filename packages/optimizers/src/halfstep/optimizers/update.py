"""A step on tensors of any layout: checks them, sorts them into columns, and runs a backend."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.checks import check_float
from halfstep.core.overlap import overlapping
from halfstep.core.tensors import (
    HALF_DTYPES,
    KERNEL_DTYPES,
    ORDINARY_TYPES,
    fp32_scalar,
    in_memory,
    is_plain,
    local_shard,
    memory_order,
    moved,
    placed_like,
    sum_dtype,
    writable,
)
from halfstep.optimizers import _cuda, _simd, _torch
from halfstep.optimizers.formula import Columns, Formula, Settings

__all__ = ["Row", "Update"]

BACKENDS = Backends("optimizer", torch=_torch, cuda=_cuda, simd=_simd)

# One weight's entry in each of the Columns: (weight, grad, *state, copy, step).
# The copy may be None, empty or the weight itself. Without a step, Settings.step counts.
Row = tuple[Any, ...]

_FP32, _STRIDED = torch.float32, torch.strided


class Update:
    """One step on some weights. Making it checks everything and changes nothing; then ``run``.

    Weights that share memory are updated one after another, as by torch's optimizers. In one call
    their threads would race.
    """

    def __init__(self, rows: Iterable[Row], formula: Formula, settings: Settings) -> None:
        self._state_keys = formula.state_keys
        self._written: list[Tensor] = []
        self._write_backs: list[tuple[Tensor, Tensor]] = []  # (destination, contiguous stand-in)
        rows, sharers = _apart_and_sharing(list(rows))
        self._sharers = [(Update([row], formula, settings), row[0], m) for row, m in sharers]
        by_kind: dict[tuple[object, ...], list[Row]] = {}
        for row in rows:
            if (kind := _kind_if_ready(row)) is None:
                self._written += (tensor for tensor in (row[0], row[-2]) if tensor is not None)
                row, kind = self._make_ready(row)
            by_kind.setdefault(kind, []).append(row)

        self._calls = []
        for (is_ordinary, *_), alike in by_kind.items():
            lists = (() if column[0] is None else column for column in zip(*alike, strict=True))
            weights, grads, *states, copies, steps = lists
            if not steps and settings.step < 1:
                raise ValueError(f"step must be at least 1, got {settings.step}")
            self._written += weights + copies
            like = (weights[0], grads[0], alike[0][-2])
            probe = functools.partial(_probe, formula, settings.refresh, *like)
            options = (formula.name, settings.refresh)
            backend = BACKENDS.choose(like, probe, options) if is_ordinary else "torch"
            columns = Columns(weights, grads, states, copies, steps)
            self._calls.append((backend, (columns, formula, _on_device(settings, like[0].device))))

    def run(self) -> None:
        with torch.no_grad():
            # These copies are made only now, as another group may have updated shared memory.
            for source, stand_in in self._write_backs:
                stand_in.copy_(source)
            for backend, arguments in self._calls:
                BACKENDS.run(backend, "update", *arguments)
            for destination, stand_in in self._write_backs:
                destination.copy_(stand_in)
            for update, own_master, shared_master in self._sharers:
                if shared_master is not None:
                    own_master.copy_(shared_master)
                update.run()
                if shared_master is not None:
                    shared_master.copy_(own_master)
        # Autograd does not see a kernel write, but must refuse a backward that comes after a step.
        torch.autograd.graph.increment_version(self._written)

    def _make_ready(self, row: Row) -> tuple[Row, tuple[object, ...]]:
        """Unwrap, check, and make contiguous: by a view where possible, else by a copy."""
        weight, grad, *state, copy, step = row
        check_float("a parameter", weight)
        check_float("a gradient", grad)
        weight, grad, *state = (
            local_shard(tensor).detach() for tensor in (weight, placed_like(grad, weight), *state)
        )
        if copy is not None:
            copy = local_shard(copy).detach()
            is_weight = is_plain(copy) and not copy.is_meta and copy.data_ptr() == weight.data_ptr()
            copy = None if is_weight or not copy.numel() else copy
        _check_beside(weight, "the gradient", grad, weight.shape)
        for key, tensor in zip(self._state_keys, state, strict=True):
            _check_beside(weight, key, tensor, weight.shape, sum_dtype(weight))
        _check_beside(weight, "the rounded copy", copy, weight.shape)
        _check_beside(weight, "step", step, (), _FP32)

        order = memory_order(weight)
        views = (t.permute(order) if t is not None and t.dim() else t for t in (*state, copy, step))
        others = [None if view is None else writable(view, self._write_backs) for view in views]
        weight = writable(weight.permute(order), self._write_backs)
        ready = (weight, in_memory(grad.permute(order)), *others)
        plain = all(tensor is None or is_plain(tensor) for tensor in ready)
        copy_dtype = None if copy is None else copy.dtype
        return ready, (plain, weight.device, weight.dtype, grad.dtype, copy_dtype, step is None)


def _apart_and_sharing(rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Tensor | None]]]:
    """The rows that can be updated together, and those that must wait for an earlier one.

    A waiting row comes with the earlier row's master if both cover the same elements, else None.
    """
    params = [row[0] if (copy := row[-2]) is None or not copy.numel() else copy for row in rows]
    sharers: dict[int, tuple[Row, Tensor | None]] = {}
    for first, *others in overlapping(params):
        for index in others:
            have_masters = all(params[k] is not rows[k][0] for k in (first, index))
            are_twins = have_masters and params[index].is_set_to(params[first])
            sharers[index] = rows[index], rows[first][0] if are_twins else None
    apart = [row for index, row in enumerate(rows) if index not in sharers] if sharers else rows
    return apart, list(sharers.values())


def _kind_if_ready(row: Row) -> tuple[object, ...] | None:
    """A key that is equal for rows that one call can take; None if the row needs preparing.

    This runs for each parameter at each step, so it calls no Python helper.
    """
    weight, grad, *state, copy, step = row
    shape, device = weight.shape, weight.device
    if grad.layout is not _STRIDED:
        return None
    for tensor in row[:-2] if copy is None else row[:-1]:
        if type(tensor) not in ORDINARY_TYPES or not tensor.is_contiguous() or tensor.is_neg():
            return None
        if tensor is not weight and not (tensor.shape == shape and tensor.device == device):
            return None
    for tensor in state:
        if tensor.dtype is not _FP32:
            return None
    weight_dtype, grad_dtype = weight.dtype, grad.dtype
    copy_dtype = None if copy is None else copy.dtype
    if (
        weight_dtype in KERNEL_DTYPES
        and grad_dtype in KERNEL_DTYPES
        and (copy is None or (weight_dtype is _FP32 and copy_dtype in HALF_DTYPES))
        and (step is None or (step.dtype is _FP32 and step.device == device and not step.ndim))
        and not (step is not None and step.is_neg())
    ):
        return True, device, weight_dtype, grad_dtype, copy_dtype, step is None
    return None


def _check_beside(
    weight: Tensor, name: str, tensor: Tensor | None, shape: Any, dtype: torch.dtype | None = None
) -> None:
    if tensor is None:
        return
    name = f"{name} of a parameter of shape {tuple(weight.shape)}"
    check_float(name, tensor, shape=shape)
    if tensor.device != weight.device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {weight.device}")
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")


def _on_device(settings: Settings, device: torch.device) -> Settings:
    def scalar(value: Tensor) -> Tensor:
        is_usual = type(value) is Tensor and value.dtype is _FP32 and value.device == device
        if is_usual and not (value.dim() or value.requires_grad or value.is_neg()):
            return value  # as amp hands them over, and the calls below are not free
        value = moved(local_shard(value).detach(), device).float()
        return in_memory(value.reshape(()) if value.dim() else value)

    def number(value: float | Tensor) -> float | Tensor:
        if not isinstance(value, Tensor):
            return float(value)
        return value.item() if value.is_cpu and device.type != "cpu" else scalar(value)

    return settings._replace(
        lr=number(settings.lr),
        grad_scale=number(settings.grad_scale),
        found_inf=None if settings.found_inf is None else scalar(settings.found_inf),
    )


def _probe(
    formula: Formula, refresh: bool, weight: Tensor, grad: Tensor, copy: Tensor | None, backend: Any
) -> list[Tensor]:
    """One step on small tensors of the same dtypes, for the first-use check."""
    device = weight.device

    def values(seed: int, dtype: torch.dtype = _FP32) -> list[Tensor]:
        return [probe_values(size, seed=seed, device=device, dtype=dtype) for size in (2053, 7)]

    states = [[v.square() + 0.5 for v in values(2 + k)] for k in range(len(formula.state_keys))]
    weights, grads = values(0, weight.dtype), values(1, grad.dtype)
    copies = [] if copy is None else values(0, copy.dtype)
    steps = [fp32_scalar(3, device), fp32_scalar(40, device)]
    settings = Settings(0.5, fp32_scalar(0.5, device), refresh=refresh)
    backend.update(Columns(weights, grads, states, copies, steps), formula.for_probe(), settings)
    return [*weights, *grads, *itertools.chain(*states), *copies, *steps]
