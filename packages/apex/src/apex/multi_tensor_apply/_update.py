"""Runs one of halfstep's formulas on Apex's lists."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.optimizer_state.weight_storage import refresh_master
from halfstep.core.tensors import HALF_DTYPES, moved
from halfstep.optimizers.formula import Formula, Settings
from halfstep.optimizers.update import Update

# In fp16, Adam's second moment is 0 for gradients under 5e-3. So 16-bit state has an fp32 twin for
# as long as its memory lives. Callers pass a new view of that each time.
_twins: weakref.WeakKeyDictionary[object, dict[object, Tensor]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def update(
    formula: Formula,
    settings: Settings,
    grads: Sequence[Tensor],
    weights: Sequence[Tensor],
    states: Sequence[Sequence[Tensor]],
    copies: Sequence[Tensor | None] | None = None,
    step: Tensor | None = None,
) -> None:
    """``step`` is the number of this step, if only the device knows it."""
    count, nothing = len(weights), [None] * len(weights)
    steps: Sequence[Tensor | None] = nothing
    if step is not None and weights:  # the kernels advance a counter for each tensor
        steps = (moved(step, weights[0].device).float().reshape(1) - 1).repeat(count).unbind()
    wide = [list(map(_widened_state, column)) for column in states]
    rows = zip(weights, grads, *wide, copies or nothing, steps, strict=True)
    Update(rows, formula, settings).run()
    for column, stand_ins in zip(states, wide, strict=True):
        for state, stand_in in zip(column, stand_ins, strict=True):
            if stand_in is not state:
                state.copy_(stand_in)


def _widened_state(state: Tensor) -> Tensor:
    if state.dtype not in HALF_DTYPES:
        return state
    twins = _twins.setdefault(state.untyped_storage(), {})
    view = state.storage_offset(), state.shape, state.stride()
    if view in twins:
        refresh_master(twins[view], state)  # the caller may have loaded or cleared its state
    else:
        twins[view] = state.float()
    return twins[view]
