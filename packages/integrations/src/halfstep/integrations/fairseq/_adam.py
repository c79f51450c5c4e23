"""fairseq's Adam on FusedAdam's kernels. Its state stays fairseq's, and so do its checkpoints."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from fairseq.optim.adam import Adam
from fairseq.optim.fused_adam import FusedAdamV1
from torch import Tensor

from halfstep.core.optimizer_state.moment_storage import FULL_KEYS, expanded, has_compact_moments
from halfstep.core.optimizer_state.weight_storage import State
from halfstep.core.tensors import existing_grads, sum_dtype, tuple_getter
from halfstep.integrations.fairseq._compact_adam import CompactAdam
from halfstep.integrations.fairseq._masters import Masters
from halfstep.integrations.fairseq._user_code import why_not_stock_optimizers
from halfstep.optimizers.adam import checked_adam
from halfstep.optimizers.base import Group, evaluate
from halfstep.optimizers.formula import Columns, Formula, Settings
from halfstep.optimizers.planner import Planner
from halfstep.optimizers.update import Update


def fuse_adam(optimizer: Any, cfg: Any) -> str | None:
    """Fuse the optimizer in place, as schedulers already hold it. Returns why not, or None."""
    if isinstance(optimizer, CompactAdam):
        if cfg.optimization.use_bmuf and cfg.bmuf.average_sync:
            raise ValueError("--average-sync cannot average compact moments; use --optimizer adam")
        return why_not_stock_optimizers()
    # fairseq picks the second wherever it finds Apex. Both keep the same state.
    if type(optimizer) not in (Adam, FusedAdamV1):
        return "not fairseq's Adam"
    for option in ("use_old_adam", "fp16_adam_stats"):
        if getattr(cfg.optimizer, option, False):
            return f"--{option.replace('_', '-')}"
    if cfg.distributed_training.ddp_backend == "fully_sharded":
        return "--ddp-backend fully_sharded"
    if reason := why_not_stock_optimizers():
        return reason
    optimizer.__class__ = FusedAdam
    optimizer.__setstate__({})  # torch makes the new class's step run hooks
    optimizer.register_load_state_dict_pre_hook(_expand_compact_state)
    return None


def _expand_compact_state(optimizer: Any, saved: dict[str, Any]) -> None:
    """Convert compact state to fp32 moments, in place because fairseq reads it again later."""
    for key, state in saved["state"].items():
        if has_compact_moments(state):
            full = expanded(state)
            saved["state"][key] = {"step": int(full["step"])} | {k: full[k] for k in FULL_KEYS}


class FusedAdam(Adam):  # type: ignore[misc]
    """With the moments m and v, at a parameter's step t::

    p -= lr * (sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps) + weight_decay * p)
    """

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        scale: float | Tensor = 1.0,
        masters: Masters | None = None,
    ) -> Any:
        """Update each parameter that has a gradient, which counts as divided by ``scale``.

        With ``masters``, the parameters are those. The gradients are then read from their 16-bit
        weights, which also receive the result.
        """
        loss = evaluate(closure)
        # Every group is checked before the first one changes.
        groups = enumerate(self.param_groups)
        plan = [each for group in groups for each in self._updates(*group, scale, masters)]
        for update, states in plan:
            update.run()
            for state in states:
                state["step"] += 1
        return loss

    @functools.cached_property
    def _planners(self) -> dict[tuple[int, int], Planner]:
        """By the numbers of a group and of one of its updates."""
        return defaultdict(Planner)

    def _updates(
        self, number: int, group: Group, scale: float | Tensor, masters: Masters | None
    ) -> Iterator[tuple[Update, Sequence[State]]]:
        """One update per step count, since a parameter that had no gradient has a lower one."""
        params, grads = (group["params"], []) if masters else existing_grads(group["params"])
        states = list(map(self.state.__getitem__, params))
        by_step: dict[int, list[int]] = defaultdict(list)
        first_step = group.get("step", 0)  # Apex's newer Adam counts by group
        for index, state in enumerate(states):
            by_step[int(state.setdefault("step", first_step)) + 1].append(index)

        def operands(indices: list[int]) -> Columns:
            pick = tuple_getter(indices)
            moments: Any = [[*map(dict.get, pick(states), repeat(key))] for key in FULL_KEYS]
            if masters:
                return masters.operands(pick, moments)
            return Columns(pick(params), pick(grads), moments, (), ())

        for place, (step, indices) in enumerate(by_step.items()):
            planner = self._planners[number, place]
            options = _formula_at(step, group), Settings(group["lr"], scale, step=step)
            if (update := planner.repeat(operands(indices), *options)) is None:
                for index in indices:
                    _fit_moments(params[index], states[index])
                update = planner.plan(operands(indices), *options)
            yield update, tuple_getter(indices)(states)


def _formula_at(step: int, group: Group) -> Formula:
    formula = checked_adam({**group, "bias_correction": True}, decoupled=True)
    # fairseq adds eps to the root before it corrects the bias, and the kernels after.
    formula.eps /= math.sqrt(1 - formula.beta2**step)
    return formula


def _fit_moments(param: Tensor, state: State) -> None:
    """Make the moments at least fp32 and put them on the parameter's device. Loading may not."""
    dtype = sum_dtype(param)
    for key in FULL_KEYS:
        if (moment := state.get(key)) is None:
            state[key] = torch.zeros_like(param, dtype=dtype)
        elif moment.dtype is not dtype or moment.device != param.device:
            state[key] = moment.to(param.device, dtype)
