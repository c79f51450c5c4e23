"""The SIMD backend: one call for all tensors."""

import torch
from torch import Tensor

from halfstep.core.simd import Library
from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Columns, Formula, Settings

LIBRARY = Library("optimizers")


def update(
    columns: Columns, formula: Formula, settings: Settings, sums: Tensor | None = None
) -> None:
    _run_pass(formula.name, columns, formula, settings, sums)


def measure(columns: Columns, formula: Formula, settings: Settings) -> Tensor:
    sums = torch.zeros(len(columns.weights), 2, dtype=torch.float32, device="cpu")
    _run_pass(f"measure_{formula.name}", columns, formula, settings, sums)
    return sums


def update_compact(columns: Columns, adam: Adam, settings: Settings) -> None:
    options = adam.constants(), adam.ignores_subnormals(), adam.moment_floor()
    LIBRARY.call("compact_adam", *_operands(columns, settings), *options)


def _run_pass(
    kernel: str, columns: Columns, formula: Formula, settings: Settings, sums: Tensor | None
) -> None:
    options = settings.refresh, settings.step, formula.constants(), formula.ignores_subnormals()
    LIBRARY.call(kernel, *_operands(columns, settings), *options, sums)


def _operands(columns: Columns, settings: Settings) -> tuple[object, ...]:
    weights, grads, states, copies, steps = columns
    lists = weights, grads, [tensor for column in states for tensor in column], copies, steps
    return *lists, float(settings.lr), float(settings.grad_scale), settings.found_inf
