"""Runs one of halfstep's formulas on Apex's lists."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.optimizer_state.weight_storage import refresh_master
from halfstep.core.tensors import HALF_DTYPES, moved
from halfstep.optimizers.formula import Formula, Settings
from halfstep.optimizers.update import Update

# In fp16, Adam's second moment is 0 for gradients under 5e-3. So 16-bit state gets an fp32 copy
# that lives as long as its storage. The key is the storage, since callers pass a new view each
# time.
_fp32_copies: weakref.WeakKeyDictionary[object, dict[object, Tensor]] = weakref.WeakKeyDictionary()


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
    """Apply the formula to the lists. Pass ``step`` if the step count is on the device."""
    count, nothing = len(weights), [None] * len(weights)
    steps: Sequence[Tensor | None] = nothing
    if step is not None and weights:  # the kernels advance a counter for each tensor
        steps = (moved(step, weights[0].device).float().reshape(1) - 1).repeat(count).unbind()
    wide = [list(map(_widened_state, column)) for column in states]
    rows = zip(weights, grads, *wide, copies or nothing, steps, strict=True)
    Update(rows, formula, settings).run()
    for column, fp32_copies in zip(states, wide, strict=True):
        for state, fp32_copy in zip(column, fp32_copies, strict=True):
            if fp32_copy is not state:
                state.copy_(fp32_copy)


def _widened_state(state: Tensor) -> Tensor:
    if state.dtype not in HALF_DTYPES:
        return state
    by_view = _fp32_copies.setdefault(state.untyped_storage(), {})
    view = state.storage_offset(), state.shape, state.stride()
    if view in by_view:
        refresh_master(by_view[view], state)  # the caller may have loaded or cleared its state
    else:
        by_view[view] = state.float()
    return by_view[view]
