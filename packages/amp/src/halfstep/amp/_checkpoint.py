"""An optimizer's part of a MixedPrecision checkpoint, in one layout for all optimizers.

It is torch's, with three differences. Parameters' keys are strings, which is what
torch.distributed.checkpoint writes back to. Each master is in its parameter's state, as FusedAdam
has it. And state that the optimizer has yet to create is there as a placeholder, because
torch.distributed.checkpoint loads only into what exists.
"""

import collections
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.amp._masters import Masters, SwappedMasters
from halfstep.core.saved_state import check_fits, check_keys, check_list, check_optimizer_layout
from halfstep.core.tensors import sum_dtype

State = dict[str, Any]

KEYS = ("optimizer", "shapes", "placeholders")


def save_optimizer(masters: Masters) -> State:
    """The entries named in ``KEYS``."""
    params = masters.params()
    saved = masters.optimizer.state_dict()
    states, placeholders = {}, []
    for (key, group), param in zip(_listed(saved), params, strict=True):
        state = dict(saved["state"].get(key, {}))
        if not state:
            placeholders.append(str(key))
        if isinstance(masters, SwappedMasters):
            if not state and param.requires_grad:
                state = _first_state(masters.optimizer, group, param) or {}
            if (master := masters.stored(param)) is not None:
                state["master"] = master.detach()
        if state:
            states[str(key)] = state
    groups = [{**g, "params": list(map(str, g["params"]))} for g in saved["param_groups"]]
    return {
        "optimizer": {**saved, "state": states, "param_groups": groups},
        "shapes": [tuple(param.shape) for param in params],
        "placeholders": placeholders,
    }


def load_optimizer(
    masters: Masters, checkpoint: Mapping[str, Any], names: dict[Tensor, str]
) -> None:
    """Check everything, then load."""
    saved, optimizer = checkpoint["optimizer"], masters.optimizer
    check_optimizer_layout("the saved optimizer", saved)
    for key in ("shapes", "placeholders"):
        check_list(f"the saved {key!r}", checkpoint[key])
    theirs = [len(group["params"]) for group in saved["param_groups"]]
    ours = [len(group["params"]) for group in optimizer.param_groups]
    if theirs != ours or len(checkpoint["shapes"]) != sum(ours):
        raise ValueError(f"the saved parameter groups have sizes {theirs}, but these have {ours}")

    states, params = {}, {}
    for (key, group), param, shape in zip(
        _listed(saved), masters.params(), checkpoint["shapes"], strict=True
    ):
        name = names[param]
        if tuple(shape) != param.shape:
            raise ValueError(
                f"{name} was saved with shape {tuple(shape)}, not {tuple(param.shape)}"
            )
        state = saved["state"].get(key, {})
        check_keys(f"the saved state of {name}", state, ())
        if "master" in state:
            check_fits(f"the saved master of {name}", state["master"], param)
        if key in checkpoint["placeholders"]:
            state = {"master": state["master"]} if "master" in state else {}
        elif param.requires_grad or state.keys() - {"master"}:
            _check_state(name, state, masters, group, param)
        states[key], params[key] = dict(state), param

    if isinstance(masters, SwappedMasters):
        _load_swapped(masters, saved, states, params)
    else:
        optimizer.load_state_dict({**saved, "state": states})


def _listed(saved: Mapping[str, Any]) -> list[tuple[Any, State]]:
    """Each parameter's key and group, in the optimizer's order."""
    return [(key, group) for group in saved["param_groups"] for key in group["params"]]


def _check_state(name: str, state: State, masters: Masters, group: State, param: Tensor) -> None:
    if not state.keys() - {"master"}:
        raise ValueError(f"the saved optimizer lacks the state of {name}")
    if isinstance(masters, SwappedMasters):
        expected = _first_state(masters.optimizer, group, param)
    else:
        expected = masters.optimizer.state.get(param) or None
    if expected is None:
        return
    if not expected:
        kind = type(masters.optimizer).__name__
        raise ValueError(f"the saved state of {name} is from another optimizer than {kind}")
    expected = {key: like for key, like in expected.items() if key != "master"}
    check_keys(f"the saved state of {name}", state, expected)
    for key, like in expected.items():
        if isinstance(like, Tensor) and like.dim() and not like.is_sparse:
            check_fits(f"the saved {key} of {name}", state[key], like)


@torch.no_grad()
def _load_swapped(
    masters: SwappedMasters, saved: State, states: dict[str, State], params: dict[str, Tensor]
) -> None:
    optimizer = masters.optimizer
    values = {key: state.pop("master", params[key]) for key, state in states.items()}
    masters.adopt(frozen=[params[key] for key, state in states.items() if state])
    # FusedAdam's groups lack some of AdamW's options.
    groups = [{**optimizer.defaults, **group} for group in saved["param_groups"]]
    # Without a copy, torch would share each tensor that has the right dtype and device.
    own = {key: copy.deepcopy(state) for key, state in states.items() if state}
    optimizer.load_state_dict({**saved, "state": own, "param_groups": groups})
    for key, param in params.items():
        if (master := masters.stored(param)) is not None:
            master.copy_(values[key])


def _first_state(optimizer: Optimizer, group: State, param: Tensor) -> State | None:
    """The state that a parameter has after one step, from a trial on a stand-in for both."""
    # An optimizer from elsewhere may keep more than a shallow copy has, so it is not tried.
    if not type(optimizer).__module__.startswith("torch.optim."):
        return None
    stand_in = torch.zeros_like(
        param, dtype=param.dtype if param.is_complex() else sum_dtype(param)
    )
    grad = torch.ones_like(stand_in)
    stand_in.grad = grad.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else grad
    twin = object.__new__(type(optimizer))
    twin.__dict__.update(
        vars(optimizer),
        state=collections.defaultdict(dict),
        param_groups=[{**optimizer.defaults, **group, "params": [stand_in]}],
    )
    if isinstance(optimizer, torch.optim.Adagrad):  # in torch 2.11 only its constructor makes state
        twin.state = torch.optim.Adagrad([stand_in], fused=twin.param_groups[0]["fused"]).state
    type(optimizer).step.__wrapped__(twin)  # type: ignore[attr-defined]  # without its hooks
    return dict(twin.state[stand_in])
