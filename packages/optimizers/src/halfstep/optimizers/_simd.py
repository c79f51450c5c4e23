"""A formula on its SIMD kernel: one call for all tensors."""

from halfstep.core.simd import Library
from halfstep.optimizers.formula import Columns, Formula, Settings

LIBRARY = Library("optimizers")


def update(columns: Columns, formula: Formula, settings: Settings) -> None:
    weights, grads, states, copies, steps = columns
    lists = weights, grads, [tensor for column in states for tensor in column], copies, steps
    lr, grad_scale, found_inf, refresh, step = settings
    numbers = float(lr), float(grad_scale), found_inf, refresh, step
    LIBRARY.call(formula.name, *lists, *numbers, formula.constants(), formula.ignores_subnormals())
