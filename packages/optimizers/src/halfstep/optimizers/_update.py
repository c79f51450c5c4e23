"""Adam on tensors of any layout: checks them, sorts them into columns, and runs a backend."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.checks import check_float
from halfstep.core.overlap import overlapping
from halfstep.core.tensors import (
    HALF_DTYPES,
    ORDINARY_TYPES,
    in_memory,
    is_plain,
    local_shard,
    memory_order,
    placed_like,
    sum_dtype,
)
from halfstep.optimizers._arguments import Columns, Settings
from halfstep.optimizers._backends import BACKENDS

# One weight's entry in each of the Columns: weight, grad, exp_avg, exp_avg_sq, copy, step.
# The copy may be None, empty or the weight itself. Without a step, Settings.step counts.
Row = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]

_FP32 = torch.float32
_KERNEL_DTYPES = (_FP32, *HALF_DTYPES)


class _Kind(NamedTuple):
    """What the rows of one call into a backend have in common."""

    device: torch.device
    weight: torch.dtype
    grad: torch.dtype
    copy: torch.dtype | None
    has_host_step: bool
    is_plain: bool


class Update:
    """One step on some weights. Making it checks everything and changes nothing; then ``run``.

    Weights that share memory are updated one after another, as by torch's optimizers. In one call
    their threads would race.
    """

    def __init__(self, rows: Iterable[Row], settings: Settings) -> None:
        self._written: list[Tensor] = []
        self._write_backs: list[tuple[Tensor, Tensor]] = []  # (destination, contiguous stand-in)
        by_kind: dict[tuple[object, ...], list[Row]] = {}
        rows, sharers = _apart_and_sharing(list(rows))
        self._sharers = [(Update([row], settings), row[0], master) for row, master in sharers]
        for row in rows:
            self._written.append(row[0])
            if row[4] is not None:
                self._written.append(row[4])
            kind = _kind_if_ready(row)
            if kind is None:
                row, kind = self._make_ready(row)
            by_kind.setdefault(kind, []).append(row)

        self._calls = []
        for key, alike in by_kind.items():
            common = _Kind._make(key)
            columns = Columns._make(
                () if column[0] is None else column for column in zip(*alike, strict=True)
            )
            if common.has_host_step and settings.step < 1:
                raise ValueError(f"step must be at least 1, got {settings.step}")
            firsts = [column[0] for column in (columns.copies, *columns[:2]) if column]
            use = (common.weight, common.grad, common.copy, settings.refresh)
            backend = BACKENDS.choose(*firsts, use=use) if common.is_plain else "torch"
            self._calls.append((backend, columns, _on_device(settings, common.device)))

    def run(self) -> None:
        with torch.no_grad():
            # Only now: the update of another group may have changed shared memory.
            for source, stand_in in self._write_backs:
                stand_in.copy_(source)
            for backend, columns, settings in self._calls:
                BACKENDS.run(backend, lambda module: module.adam(columns, settings))  # noqa: B023
            for destination, stand_in in self._write_backs:
                destination.copy_(stand_in)
            for update, own_master, shared_master in self._sharers:
                if shared_master is not None:
                    own_master.copy_(shared_master)
                update.run()
                if shared_master is not None:
                    shared_master.copy_(own_master)
        # Kernels write behind autograd's back, which must notice a step before backward.
        torch.autograd.graph.increment_version(self._written)

    def _make_ready(self, row: Row) -> tuple[Row, _Kind]:
        """Unwrap, check, and make contiguous: by a view where possible, else by a copy."""
        weight, grad, exp_avg, exp_avg_sq, copy, step = row
        check_float("a parameter", weight)
        check_float("a gradient", grad)
        weight, grad, exp_avg, exp_avg_sq = (
            local_shard(tensor).detach()
            for tensor in (weight, placed_like(grad, weight), exp_avg, exp_avg_sq)
        )
        if copy is not None:
            copy = local_shard(copy).detach()
            if _is_absent(copy, weight):
                copy = None
        _check(weight, grad, exp_avg, exp_avg_sq, copy, step)

        order = memory_order(weight)

        def writable(tensor: Tensor) -> Tensor:
            view = tensor.permute(order) if tensor.dim() else tensor
            if view.is_contiguous() and not view.is_neg():
                return view
            self._write_backs.append((view, view.new_empty(view.shape)))
            return self._write_backs[-1][1]

        ready = (
            writable(weight),
            in_memory(grad.permute(order)),
            writable(exp_avg),
            writable(exp_avg_sq),
            None if copy is None else writable(copy),
            None if step is None else writable(step),
        )
        plain = all(tensor is None or is_plain(tensor) for tensor in ready)
        copy_dtype = None if copy is None else copy.dtype
        return ready, _Kind(
            weight.device, weight.dtype, grad.dtype, copy_dtype, step is None, plain
        )


def _apart_and_sharing(rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Tensor | None]]]:
    """The rows that can be updated together, and those that must wait for an earlier one.

    Each of the latter comes with the earlier row's master, if both stand for the same elements.
    """
    params = [row[0] if row[4] is None or not row[4].numel() else row[4] for row in rows]
    sharers: dict[int, tuple[Row, Tensor | None]] = {}
    for first, *others in overlapping(params):
        for index in others:
            have_masters = all(params[k] is not rows[k][0] for k in (first, index))
            are_twins = have_masters and params[index].is_set_to(params[first])
            sharers[index] = rows[index], rows[first][0] if are_twins else None
    apart = [row for index, row in enumerate(rows) if index not in sharers] if sharers else rows
    return apart, list(sharers.values())


def _kind_if_ready(row: Row) -> tuple[object, ...] | None:
    """The fields of ``_Kind`` for the usual row, which a backend can take as it is.

    This runs for each parameter at each step, so it is spelled out and makes no call of its own.
    """
    weight, grad, exp_avg, exp_avg_sq, copy, step = row
    shape, device = weight.shape, weight.device
    if grad.layout is not torch.strided:
        return None
    for tensor in row[:4] if copy is None else row[:5]:
        if not (
            type(tensor) in ORDINARY_TYPES
            and tensor.is_contiguous()  # type: ignore[union-attr]
            and not tensor.is_neg()  # type: ignore[union-attr]
            and tensor.shape == shape  # type: ignore[union-attr]
            and tensor.device == device  # type: ignore[union-attr]
        ):
            return None
    weight_dtype, grad_dtype = weight.dtype, grad.dtype
    copy_dtype = None if copy is None else copy.dtype
    if (
        exp_avg.dtype is exp_avg_sq.dtype is _FP32
        and weight_dtype in _KERNEL_DTYPES
        and grad_dtype in _KERNEL_DTYPES
        and (copy is None or (weight_dtype is _FP32 and copy_dtype in HALF_DTYPES))
        and (step is None or (step.dtype is _FP32 and step.device == device and not step.dim()))
        and not (step is not None and step.is_neg())
    ):
        return device, weight_dtype, grad_dtype, copy_dtype, step is None, True
    return None


def _is_absent(copy: Tensor, weight: Tensor) -> bool:
    if copy.numel() == 0:
        return True
    return is_plain(copy) and not copy.is_meta and copy.data_ptr() == weight.data_ptr()


def _check(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    copy: Tensor | None,
    step: Tensor | None,
) -> None:
    wide = sum_dtype(weight)
    for name, tensor, shape, dtype in (
        ("the gradient", grad, weight.shape, None),
        ("exp_avg", exp_avg, weight.shape, wide),
        ("exp_avg_sq", exp_avg_sq, weight.shape, wide),
        ("the rounded copy", copy, weight.shape, None),
        ("step", step, (), _FP32),
    ):
        if tensor is None:
            continue
        name = f"{name} of a parameter of shape {tuple(weight.shape)}"
        check_float(name, tensor, shape=shape)
        if tensor.device != weight.device:
            raise ValueError(f"{name} is on {tensor.device}, but must be on {weight.device}")
        if dtype is not None and tensor.dtype != dtype:
            raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")


def _on_device(settings: Settings, device: torch.device) -> Settings:
    def scalar(value: Tensor) -> Tensor:
        # An asynchronous copy to the host could be read before it has arrived.
        value = local_shard(value).detach().to(device, _FP32, non_blocking=device.type != "cpu")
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
