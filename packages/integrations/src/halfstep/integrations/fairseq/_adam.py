"""fairseq's Adam on FusedAdam's kernels. Its state stays fairseq's, and so do its checkpoints."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from fairseq.optim.adam import Adam
from fairseq.optim.fused_adam import FusedAdamV1
from torch import Tensor

from halfstep.core.optimizer_state.moment_storage import FULL_KEYS, expanded, has_compact_moments
from halfstep.core.optimizer_state.weight_storage import State
from halfstep.core.tensors import sum_dtype
from halfstep.integrations.fairseq._compact_adam import CompactAdam
from halfstep.optimizers.adam import checked_adam
from halfstep.optimizers.base import Group, evaluate
from halfstep.optimizers.formula import Settings
from halfstep.optimizers.update import Row, Update


def fuse_adam(optimizer: Any, cfg: Any) -> str | None:
    """Fuse the optimizer in place, as schedulers already hold it. Returns why not, or None."""
    # With bf16, fairseq resets its factor for the gradients only if it applies the factor itself.
    takes_scale = not cfg.common.bf16
    if isinstance(optimizer, CompactAdam):
        if cfg.optimization.use_bmuf and cfg.bmuf.average_sync:
            raise ValueError("--average-sync cannot average compact moments; use --optimizer adam")
        optimizer.supports_step_with_scale = takes_scale
        return None
    # fairseq picks the second wherever it finds Apex. Both keep the same state.
    if type(optimizer) not in (Adam, FusedAdamV1):
        return "not fairseq's Adam"
    for option in ("use_old_adam", "fp16_adam_stats"):
        if getattr(cfg.optimizer, option, False):
            return f"--{option.replace('_', '-')}"
    if cfg.distributed_training.ddp_backend == "fully_sharded":
        return "--ddp-backend fully_sharded"
    optimizer.__class__ = FusedAdam
    optimizer.__setstate__({})  # torch makes the new class's step run hooks
    optimizer.supports_step_with_scale = takes_scale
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

    supports_step_with_scale = False

    def step(self, closure: Callable[[], Any] | None = None, scale: float | Tensor = 1.0) -> Any:
        """Update each parameter that has a gradient, which counts as divided by ``scale``."""
        loss = evaluate(closure)
        # Every group is checked before the first one changes.
        plan = [each for group in self.param_groups for each in self._updates(group, scale)]
        for update, states in plan:
            update.run()
            for state in states:
                state["step"] += 1
        return loss

    def _updates(self, group: Group, scale: float | Tensor) -> Iterator[tuple[Update, list[State]]]:
        """One update per step count, since a parameter that had no gradient has a lower one."""
        by_step: dict[int, list[tuple[Row, State]]] = defaultdict(list)
        for param in group["params"]:
            if param.grad is not None:
                state = self._fitted_state(param, group)
                row = (param, param.grad, state["exp_avg"], state["exp_avg_sq"], None, None)
                by_step[int(state["step"]) + 1].append((row, state))
        for step, members in by_step.items():
            formula = checked_adam({**group, "bias_correction": True}, decoupled=True)
            # fairseq adds eps to the root before it corrects the bias, and the kernels after.
            formula.eps /= math.sqrt(1 - formula.beta2**step)
            rows, states = zip(*members, strict=True)
            yield Update(rows, formula, Settings(group["lr"], scale, step=step)), list(states)

    def _fitted_state(self, param: Tensor, group: Group) -> State:
        """A parameter's state, in at least fp32 and on its device, which loading may undo."""
        state: State = self.state[param]
        state.setdefault("step", group.get("step", 0))  # Apex's newer Adam counts by group
        dtype = sum_dtype(param)
        for key in FULL_KEYS:
            if (moment := state.get(key)) is None:
                state[key] = torch.zeros_like(param, dtype=dtype)
            elif moment.dtype is not dtype or moment.device != param.device:
                state[key] = moment.to(param.device, dtype)
        return state
