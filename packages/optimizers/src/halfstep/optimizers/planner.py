"""Plans updates for an optimizer that keeps its own state, and checks its tensors only once."""

import itertools

from halfstep.optimizers._arrangement import Arrangement, Inventory, arrangement_of
from halfstep.optimizers.formula import Columns, Formula, Settings
from halfstep.optimizers.update import Update

__all__ = ["Planner"]


class Planner:
    """Remembers how the last operands were sorted into calls. It keeps no tensor alive.

    The operands are Columns of any layouts, dtypes and devices.
    """

    def __init__(self) -> None:
        self._last: Arrangement | None = None

    def plan(self, operands: Columns, formula: Formula, settings: Settings) -> Update:
        """Check each tensor, and return the update."""
        weights, grads, states, copies, steps = operands
        absent = [None] * len(weights)
        rows = zip(weights, grads, *states, copies or absent, steps or absent, strict=True)
        update = Update(rows, formula, settings)
        calls = update.columns()
        self._last = arrangement_of(_inventory_of(operands), calls) if calls else None
        return update

    def repeat(self, operands: Columns, formula: Formula, settings: Settings) -> Update | None:
        """The update, if the operands are laid out as in the last ``plan``. Otherwise None."""
        calls = None if self._last is None else self._last.columns(_inventory_of(operands))
        if calls is None:
            return None
        update = Update([], formula, settings)
        for columns in calls:
            update.add(columns)
        return update


def _inventory_of(operands: Columns) -> Inventory:
    weights, grads, states, copies, steps = operands
    values = [*weights, *grads, *itertools.chain(*states), *copies, *steps]
    return Inventory(copies or weights, values, ((len(states), len(copies), len(steps)), []))
