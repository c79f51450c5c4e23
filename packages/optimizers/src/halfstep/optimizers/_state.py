"""FusedAdam's options and per-parameter state: making them, checking them, loading them."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.core.checks import check_number
from halfstep.core.saved_state import (
    check_fits,
    check_keys,
    check_optimizer_layout,
    check_version,
    saved_number,
)
from halfstep.core.tensors import HALF_DTYPES, sum_dtype

VERSION = 1

Group = dict[str, Any]
State = dict[str, Any]

_MOMENTS = ("exp_avg", "exp_avg_sq")
# Keys of torch's and Apex's groups that say nothing more once they have been translated.
_FOREIGN_KEYS = (
    *("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused"),
    *("decoupled_weight_decay", "step"),
)


def check_options(group: Mapping[str, Any], least_lr: float = -math.inf) -> None:
    """Only a new lr must be at least 0: some schedules end a little below that."""
    lr, betas = group["lr"], group["betas"]
    if not isinstance(lr, Tensor):
        check_number("lr", lr, least_lr)
    elif lr.numel() != 1 or not lr.is_floating_point():
        raise ValueError(f"a tensor lr must be one float, got {lr.dtype} of {tuple(lr.shape)}")
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers, got {betas!r}")
    for index, beta in enumerate(betas):
        check_number(f"betas[{index}]", beta, 0, 1)
        if beta == 1:
            raise ValueError(f"betas[{index}] must be less than 1")
    check_number("eps", group["eps"], 0)
    check_number("weight_decay", group["weight_decay"], 0)
    for name in ("lr", "eps", "weight_decay"):
        if not isinstance(group[name], Tensor) and math.isinf(group[name]):
            raise ValueError(f"{name} must be finite")
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"FusedAdam does not have {name}=True; torch.optim.AdamW does")


def fit_state(state: State, param: Tensor, master_weights: bool) -> None:
    """Create what is missing, and follow a parameter that has been moved or cast."""
    wide = sum_dtype(param)
    wanted = {"step": torch.float32, "exp_avg": wide, "exp_avg_sq": wide}
    if master_weights and param.dtype in HALF_DTYPES:
        wanted["master"] = wide
    else:
        state.pop("master", None)
    for key, dtype in wanted.items():
        old = state.get(key)
        if old is not None and not (isinstance(old, Tensor) and old.is_meta):
            state[key] = torch.as_tensor(old).to(param.device, dtype)
        elif key == "step":
            state[key] = torch.zeros((), dtype=dtype, device=param.device)
        elif key == "master":
            state[key] = param.detach().to(dtype)
        else:
            state[key] = torch.zeros_like(param, dtype=dtype)


def read_checkpoint(
    saved: Mapping[str, Any], groups: list[Group]
) -> tuple[list[Group], dict[Tensor, State]]:
    """Check a state of ours, torch's or Apex's; return each group's options and each state."""
    check_keys("the saved optimizer", saved, ())
    check_version("the saved optimizer", saved.get("version", VERSION), VERSION)
    check_optimizer_layout("the saved optimizer", saved)
    if len(saved["param_groups"]) != len(groups):
        raise ValueError(
            f"the saved optimizer has {len(saved['param_groups'])} parameter groups, "
            f"but this one has {len(groups)}"
        )
    options, states = [], {}
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        where = f"parameter group {number}"
        check_keys(f"the saved {where}", theirs, ("lr", "betas", "eps", "weight_decay"))
        if len(theirs["params"]) != len(ours["params"]):
            raise ValueError(
                f"the saved {where} has {len(theirs['params'])} parameters, "
                f"but this one has {len(ours['params'])}"
            )
        options.append(_read_options(theirs, ours))
        names = ours.get("param_names", theirs["params"])
        for key, name, param in zip(theirs["params"], names, ours["params"], strict=True):
            entry = saved["state"].get(key) or {}
            states[param] = _read_state(f"parameter {name!r}", entry, theirs, param)
    return options, states


def _read_options(theirs: Group, ours: Group) -> Group:
    check_options(theirs)
    options = {key: value for key, value in ours.items() if key != "params"}
    for key, value in theirs.items():
        if key not in ("params", *_FOREIGN_KEYS):
            options[key] = copy.deepcopy(value)
    if "decoupled_weight_decay" in theirs:
        options["adam_w_mode"] = theirs["decoupled_weight_decay"]
    return options


def _read_state(name: str, entry: State, group: Group, param: Tensor) -> State:
    check_keys(f"the saved state of {name}", entry, ())
    state = {key: entry[key] for key in (*_MOMENTS, "master") if key in entry}
    if entry.keys() - {"master"}:
        if "step" in group:  # Apex counts by group
            entry = {"step": group["step"], **entry}
        check_keys(f"the saved state of {name}", entry, ("step", *_MOMENTS))
    for key, value in state.items():
        check_fits(f"the saved {key} of {name}", value, param)
    if "step" in entry:
        state["step"] = saved_number(f"the saved step of {name}", entry["step"])
    return state


@torch.no_grad()
def load_options(groups: list[Group], options: list[Group]) -> None:
    """A tensor lr is filled, not replaced: a CUDA graph may hold its address."""
    filled: dict[Tensor, float] = {}
    for group, saved, lr in zip(groups, options, [float(o["lr"]) for o in options], strict=True):
        place = group["lr"]
        if isinstance(place, Tensor) and filled.setdefault(place, lr) != lr:
            place = place.clone()  # an earlier group shares it, and was saved with another lr
        group.update(saved, lr=place.fill_(lr) if isinstance(place, Tensor) else lr)


@torch.no_grad()
def load_state(state: State, saved: State, param: Tensor) -> None:
    """Copy in place, so that resuming needs no more memory than training."""
    state["step"].fill_(saved.get("step", 0))
    for key in _MOMENTS:
        if key in saved:
            state[key].copy_(saved[key])
        else:
            state[key].zero_()
    if "master" in state:
        state["master"].copy_(saved.get("master", param))
