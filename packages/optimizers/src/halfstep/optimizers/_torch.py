"""The PyTorch backend. It reads tensor values only on a CPU, to avoid host syncs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.chunks import flat_pieces
from halfstep.core.optimizer_state.compact_moments import (
    BLOCK,
    block_draws,
    decode,
    element_draws,
    encode,
    in_blocks,
)
from halfstep.core.optimizer_state.remainder import joined, split
from halfstep.core.optimizer_state.weight_storage import refresh_master
from halfstep.core.tensors import fp32_scalar, is_plain, sum_dtype
from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Columns, Formula, Settings


def update(
    columns: Columns, formula: Formula, settings: Settings, sums: Tensor | None = None
) -> None:
    if (begun := _begin(columns, settings, counts=sums is None)) is None:
        return
    columns, settings = begun
    if formula.apply_with_torch_kernel(columns, settings):
        return
    for index, step in enumerate(columns.steps):
        for weight, grad, state, copy in _pieces(columns, index, settings):
            wide = weight.to(sum_dtype(weight))
            options: dict[str, Any] = {"lr": settings.lr, "step": step.to(wide.dtype)}
            if sums is None:
                grad = _unscaled(grad, wide.dtype, settings)
                new, *new_state = formula.apply(wide, grad, *state, **options)
                _write(state, new_state, settings)
            else:
                new = formula.move(wide, *state, **options, sums=sums[index])
            _write([weight, *copy], [new] * (1 + len(copy)), settings)


def measure(columns: Columns, formula: Formula, settings: Settings) -> Tensor:
    dtype, device = sum_dtype(columns.weights[0]), columns.weights[0].device
    sums = torch.zeros(len(columns.weights), 2, dtype=dtype, device=device)
    if (begun := _begin(columns, settings)) is None:
        return sums
    columns, settings = begun
    for index, step in enumerate(columns.steps):
        for weight, grad, state, _ in _pieces(columns, index, settings):
            grad = _unscaled(grad, dtype, settings)
            own, *new_state = formula.measure(weight.to(dtype), grad, *state, step=step.to(dtype))
            _write(state, new_state, settings)
            sums[index] += own
    return sums


def update_compact(columns: Columns, adam: Adam, settings: Settings) -> None:
    if (begun := _begin(columns, settings)) is None:
        return
    (weights, grads, (all_words, all_scales), remainders, steps), settings = begun
    floor = adam.moment_floor()
    for index, step in enumerate(steps):
        outputs = [weights[index], all_words[index], *remainders[index : index + 1]]
        of_blocks, start = block_draws(step, len(all_scales[index])), 0
        for *targets, grad in flat_pieces(outputs, [grads[index]]):
            blocks = slice(start, start := start + -(-len(grad) // BLOCK))
            scales, draws = all_scales[index][blocks], element_draws(of_blocks[blocks])
            weight, words, *remainder = map(in_blocks, targets)
            exact = joined(weight, remainder[0]) if remainder else weight.float()
            grad = _unscaled(in_blocks(grad), torch.float32, settings)
            moments = decode(words, scales[:, None])
            exact, first, second = adam.apply(exact, grad, *moments, lr=settings.lr, step=step)
            words, new_scales = encode(first, second, floor, draws)
            weight, *remainder = split(exact, weight.dtype, draws) if remainder else [exact]
            results = [each.view(-1)[: len(targets[0])] for each in (weight, words, *remainder)]
            _write([*targets, scales], [*results, new_scales], settings)


def _begin(
    columns: Columns, settings: Settings, counts: bool = True
) -> tuple[Columns, Settings] | None:
    """Advance the step counts. Returns None if the step is known to be skipped."""
    first = columns.weights[0]
    if first.is_cpu:
        if settings.found_inf is not None and settings.found_inf.item():
            return None
        lr, grad_scale = float(settings.lr), float(settings.grad_scale)
        settings = settings._replace(lr=lr, grad_scale=grad_scale, found_inf=None)

    steps = list(columns.steps)
    if not steps:
        steps = [fp32_scalar(settings.step, first.device)] * len(columns.weights)
    elif counts and settings.found_inf is None:
        torch._foreach_add_(steps, 1.0)
    elif counts and settings.found_inf is not None:
        torch._foreach_add_(steps, [(settings.found_inf == 0).float()] * len(steps))
    return columns._replace(steps=steps), settings


def _pieces(
    columns: Columns, index: int, settings: Settings
) -> Iterator[tuple[Tensor, Tensor, list[Tensor], list[Tensor]]]:
    """One weight, its gradient, its state and any copy, in chunks. A subclass stays whole."""
    count = len(columns.states)
    tensors = [column[index] for column in (columns.weights, columns.grads, *columns.states)]
    tensors += columns.copies[index : index + 1]
    for weight, grad, *rest in (
        flat_pieces([], tensors) if all(map(is_plain, tensors)) else [tensors]
    ):
        if settings.refresh and columns.copies:
            refresh_master(weight, rest[count])
        yield weight, grad, rest[:count], rest[count:]


def _unscaled(grad: Tensor, dtype: torch.dtype, settings: Settings) -> Tensor:
    scale = settings.grad_scale
    if not isinstance(scale, Tensor) and scale == 1:
        return grad.to(dtype)
    return grad / scale if grad.dtype is dtype else grad.to(dtype).div_(scale)


def _write(targets: Sequence[Tensor], values: Sequence[Tensor], settings: Settings) -> None:
    for target, value in zip(targets, values, strict=True):
        if settings.found_inf is not None:
            value = torch.where(settings.found_inf != 0, target, value)
        target.copy_(value)
