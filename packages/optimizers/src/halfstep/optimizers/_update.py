"""Adam on tensors of any layout: checks them, sorts them into columns, and runs a backend."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core._backend import is_plain
from halfstep.core._checks import check_float
from halfstep.core._chunks import sum_dtype
from halfstep.core._tensor_lists import (
    HALF_DTYPES,
    ORDINARY_TYPES,
    local_shard,
    memory_order,
    placed_like,
)
from halfstep.optimizers._arguments import Columns, Settings
from halfstep.optimizers._backends import FAMILY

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
    """One step on some weights. Making it checks everything and changes nothing; then ``run``."""

    def __init__(self, rows: Iterable[Row], settings: Settings) -> None:
        self._written: list[Tensor] = []
        self._write_backs: list[tuple[Tensor, Tensor]] = []  # (destination, contiguous stand-in)
        by_kind: dict[tuple[object, ...], list[Row]] = {}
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
            backend = FAMILY.choose(*firsts) if common.is_plain else "torch"
            self._calls.append((backend, columns, _on_device(settings, common.device)))

    def run(self) -> None:
        with torch.no_grad():
            for backend, columns, settings in self._calls:
                FAMILY.run(backend, lambda module: module.adam(columns, settings))  # noqa: B023
            for destination, stand_in in self._write_backs:
                destination.copy_(stand_in)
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
            view = tensor.permute(order)
            if view.is_contiguous():
                return view
            self._write_backs.append((view, view.contiguous()))
            return self._write_backs[-1][1]

        ready = (
            writable(weight),
            grad.permute(order).contiguous(),
            writable(exp_avg),
            writable(exp_avg_sq),
            None if copy is None else writable(copy),
            step,
        )
        plain = all(tensor is None or is_plain(tensor) for tensor in ready)
        copy_dtype = None if copy is None else copy.dtype
        return ready, _Kind(
            weight.device, weight.dtype, grad.dtype, copy_dtype, step is None, plain
        )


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
        return value.reshape(()) if value.dim() else value

    def number(value: float | Tensor) -> float | Tensor:
        if not isinstance(value, Tensor):
            return float(value)
        return value.item() if value.is_cpu and device.type != "cpu" else scalar(value)

    return settings._replace(
        lr=number(settings.lr),
        grad_scale=number(settings.grad_scale),
        found_inf=None if settings.found_inf is None else scalar(settings.found_inf),
    )
