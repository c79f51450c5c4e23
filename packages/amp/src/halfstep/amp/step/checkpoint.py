"""Saves and loads a MixedPrecision's state, in one layout for all optimizers.

The optimizer's part is torch's, with three differences. Parameters' keys are strings, which is what
torch.distributed.checkpoint writes back to. Each master is in its parameter's state, as FusedAdam
has it. And state that the optimizer has yet to create is there as a placeholder, because
torch.distributed.checkpoint loads only into what exists.
"""

import copy
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.amp.step.scale_state import ScaleState
from halfstep.amp.weights.masters import ByParam, Masters, SwappedMasters
from halfstep.core.optimizer_state.interrupts import forget_unfinished_step, warn_of_unfinished_step
from halfstep.core.optimizer_state.moment_storage import (
    check_saved_moments,
    expanded,
    has_compact_moments,
)
from halfstep.core.optimizer_state.optimizer_kind import check_same_kind, is_torch_optimizer
from halfstep.core.optimizer_state.remainder import is_remainder
from halfstep.core.optimizer_state.saved_precision import restore_precision
from halfstep.core.optimizer_state.saved_state import (
    check_fits,
    check_keys,
    check_list,
    check_optimizer_layout,
    check_version,
    saved_number,
)
from halfstep.core.optimizer_state.step_protocol import TakesHandover, can_fuse
from halfstep.core.optimizer_state.weight_storage import (
    STORAGE_KEYS,
    State,
    check_saved_weight,
    extra_precision,
    saved_weight,
    storage_in,
)
from halfstep.core.optimizer_state.zero_redundancy import (
    consolidated_state,
    load_shard,
    stepping_optimizer,
)
from halfstep.core.tensors import HALF_DTYPES
from halfstep.core.torch_private import without_global_step_hooks

VERSION = 2  # which only compact state needs; any other is saved as version 1


def save(masters: Masters, scale: ScaleState, steps: int) -> State:
    if not masters.is_fused:  # a fused optimizer warns by itself
        warn_of_unfinished_step(masters.optimizer)
    params = masters.params()
    if masters.is_fused:  # state that is missing, as after a load, is created
        cast(TakesHandover, masters.optimizer).keep_masters(masters.lasting, {})
    saved = consolidated_state(masters.optimizer)
    states, placeholders = {}, []
    for (key, group), param in zip(_listed(saved), params, strict=True):
        state = dict(saved["state"].get(key, {}))
        if not _optimizers_part(state):
            placeholders.append(str(key))
        if isinstance(masters, SwappedMasters):
            if not state and param.requires_grad:
                state = _first_state(masters.optimizer, group, param) or {}
            state |= masters.weight_state(param)
        if state:
            states[str(key)] = state
    groups = [{**g, "params": list(map(str, g["params"]))} for g in saved["param_groups"]]
    return {
        "version": VERSION if any(map(has_compact_moments, states.values())) else 1,
        "steps": steps,
        "scaler": scale.state_dict(),
        "optimizer": {**saved, "state": states, "param_groups": groups},
        "shapes": [tuple(param.shape) for param in params],
        "placeholders": placeholders,
    }


def read_counters(saved: Mapping[str, Any], scale: ScaleState) -> tuple[int, ScaleState]:
    """Check the version and the keys, and return the saved step count and loss scale."""
    name = "MixedPrecision's state"
    check_keys(name, saved, ("version",))
    check_version(name, saved["version"], VERSION)
    check_keys(name, saved, ("steps", "scaler", "optimizer", "shapes", "placeholders"))
    return int(saved_number("the saved steps", saved["steps"])), scale.read(saved["scaler"])


def load_optimizer(
    masters: Masters, checkpoint: Mapping[str, Any], names: dict[Any, str]
) -> tuple[ByParam, ByParam]:
    """Check everything, then load.

    Returns the arguments of ``restore_precision``, as the model's weights may be loaded later.
    """
    saved, optimizer = checkpoint["optimizer"], masters.optimizer
    check_optimizer_layout(saved, optimizer.param_groups)
    for key in ("shapes", "placeholders"):
        check_list(f"the saved {key!r}", checkpoint[key])
    listed, shapes = _listed(saved), checkpoint["shapes"]
    if len(shapes) != len(listed):
        raise ValueError(f"the saved 'shapes' has {len(shapes)} entries, but needs {len(listed)}")

    states, params = {}, {}
    for (key, group), param, shape in zip(listed, masters.params(), shapes, strict=True):
        name = names[param]
        if tuple(shape) != param.shape:
            raise ValueError(
                f"{name} was saved with shape {tuple(shape)}, not {tuple(param.shape)}"
            )
        state = saved["state"].get(key, {})
        check_keys(f"the saved state of {name}", state, ())
        check_saved_weight(name, state, param)
        if has_compact_moments(state):
            check_saved_moments(name, state, param)
            state = state if can_fuse(stepping_optimizer(optimizer)) else expanded(state)
        if key in checkpoint["placeholders"]:
            state = saved_weight(state)
        elif param.requires_grad or _optimizers_part(state):
            _check_state(name, state, _expected_state(masters, saved, group, param), optimizer)
        states[key], params[key] = dict(state), param

    if isinstance(masters, SwappedMasters):  # any other optimizer checks for itself
        check_same_kind({**saved, "state": states}, optimizer)
        _load_swapped(masters, saved, states, params)
    else:
        optimizer.load_state_dict({**saved, "state": states})
    exact, swapped, is_swapped = {}, {}, isinstance(masters, SwappedMasters)
    for key, param in params.items():
        if (stored := extra_precision(states[key])) is None:
            continue
        if param.dtype not in HALF_DTYPES:
            exact[param] = stored
        elif is_swapped and is_remainder(stored) and (kept := masters.weight_state(param)):
            exact[param], swapped[param] = stored, kept["master"]
    restore_precision(exact, swapped)
    forget_unfinished_step(optimizer)
    return exact, swapped


def _listed(saved: Mapping[str, Any]) -> list[tuple[Any, State]]:
    """Each parameter's key and group, in the optimizer's order."""
    return [(key, group) for group in saved["param_groups"] for key in group["params"]]


def _optimizers_part(state: State) -> State:
    return {key: value for key, value in state.items() if key not in STORAGE_KEYS}


def _expected_state(masters: Masters, saved: State, group: State, param: Tensor) -> State | None:
    """A state in the form that the saved one must have, if that is known."""
    if not isinstance(masters, SwappedMasters):
        state = masters.optimizer.state.get(param, {})
        # Apex counts steps by group, and these optimizers read that. torch's SGD counts none.
        lacks_step = "step" in group or "momentum_buffer" in state
        return {k: v for k, v in state.items() if k != "step" or not lacks_step} or None
    try:
        return _first_state(masters.optimizer, group, param)
    except Exception:
        check_same_kind(saved, masters.optimizer)  # options that it cannot step with are to blame
        raise


def _check_state(name: str, state: State, expected: State | None, optimizer: Optimizer) -> None:
    if not _optimizers_part(state):
        raise ValueError(f"the saved optimizer lacks the state of {name}")
    if expected is None:
        return
    if not expected:
        kind = type(stepping_optimizer(optimizer)).__name__
        raise ValueError(f"the saved state of {name} is from another optimizer than {kind}")
    expected = _optimizers_part(expected)
    if has_compact_moments(state) or has_compact_moments(expected):  # FusedAdam checks either kind
        return
    check_keys(f"the saved state of {name}", state, expected)
    for key, like in expected.items():
        if isinstance(like, Tensor) and like.dim() and not like.is_sparse:
            check_fits(f"the saved {key} of {name}", state[key], like)


@torch.no_grad()
def _load_swapped(
    masters: SwappedMasters, saved: State, states: dict[str, State], params: dict[str, Tensor]
) -> None:
    optimizer = masters.optimizer
    own = {key: part for key, state in states.items() if (part := _optimizers_part(state))}
    masters.adopt(frozen=[params[key] for key in own])
    # FusedAdam's groups lack some of AdamW's options.
    defaults = stepping_optimizer(optimizer).defaults
    groups = [{**defaults, **group} for group in saved["param_groups"]]
    # Without a copy, torch would share each tensor that has the right dtype and device.
    own = {key: copy.deepcopy(state) for key, state in own.items()}
    load_shard(optimizer, {**saved, "state": own, "param_groups": groups})
    for key, param in params.items():
        kept = masters.weight_state(param)
        storage_in(kept).load(param, kept, states[key])


def _first_state(optimizer: Optimizer, group: State, param: Tensor) -> State | None:
    """The state that a parameter has after one step, found by stepping a new optimizer."""
    optimizer = stepping_optimizer(optimizer)
    # Only torch's optimizers are known to need nothing but their groups in order to be built.
    if not is_torch_optimizer(optimizer):
        return None
    stand_in = torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
    grad = torch.ones_like(stand_in)
    stand_in.grad = grad.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else grad
    options = {**optimizer.defaults, **group, "params": [stand_in]}
    options.pop("param_names", None)
    trial = type(optimizer)([options])  # type: ignore[call-arg]
    with without_global_step_hooks():
        trial.step()
    return dict(trial.state[stand_in])
