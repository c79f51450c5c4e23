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
from halfstep.core._chunks import sum_dtype
from halfstep.core._saved_state import check_fits, check_keys

State = dict[str, Any]

KEYS = ("optimizer", "shapes", "placeholders")


def save_optimizer(masters: Masters) -> State:
    """The entries named in ``KEYS``."""
    params = masters.params()
    saved = masters.optimizer.state_dict()
    groups = saved["param_groups"]
    by_key = dict(zip((key for group in groups for key in group["params"]), params, strict=True))
    states = {key: dict(state) for key, state in saved["state"].items() if state}
    placeholders = []
    if isinstance(masters, SwappedMasters):
        for key, param in by_key.items():
            options = (
                next(group for group in groups if key in group["params"])
                if key not in states
                else None
            )
            if options is not None and param.requires_grad:
                states[key] = _first_state(masters.optimizer, options, param)
                placeholders.append(str(key))
            if (master := masters.stored(param)) is not None:
                states.setdefault(key, {})["master"] = master.detach()
    return {
        "optimizer": {
            **saved,
            "state": {str(key): state for key, state in states.items() if state},
            "param_groups": [{**g, "params": list(map(str, g["params"]))} for g in groups],
        },
        "shapes": [tuple(param.shape) for param in params],
        "placeholders": placeholders,
    }


def load_optimizer(
    masters: Masters, checkpoint: Mapping[str, Any], names: dict[Tensor, str]
) -> None:
    """Check everything, then load."""
    saved, optimizer = checkpoint["optimizer"], masters.optimizer
    check_keys("the saved optimizer", saved, ("state", "param_groups"))
    for number, group in enumerate(saved["param_groups"]):
        check_keys(f"the saved parameter group {number}", group, ("params",))
    theirs = [len(group["params"]) for group in saved["param_groups"]]
    ours = [len(group["params"]) for group in optimizer.param_groups]
    if theirs != ours or len(checkpoint["shapes"]) != sum(ours):
        raise ValueError(f"the saved parameter groups have sizes {theirs}, but these have {ours}")

    listed = [(key, group) for group in saved["param_groups"] for key in group["params"]]
    states, params = {}, {}
    for (key, group), param, shape in zip(
        listed, masters.params(), checkpoint["shapes"], strict=True
    ):
        name = names[param]
        if tuple(shape) != param.shape:
            raise ValueError(
                f"{name} was saved with shape {tuple(shape)}, not {tuple(param.shape)}"
            )
        state = dict(saved["state"].get(key, {}))
        if key in checkpoint["placeholders"]:
            state = {"master": state["master"]} if "master" in state else {}
        if isinstance(masters, SwappedMasters):
            _check_state(name, state, optimizer, group, param)
        states[key], params[key] = state, param

    if isinstance(masters, SwappedMasters):
        _load_swapped(masters, saved, states, params)
    else:
        optimizer.load_state_dict({**saved, "state": states})


def _check_state(
    name: str, state: State, optimizer: Optimizer, group: State, param: Tensor
) -> None:
    if "master" in state:
        check_fits(f"the saved master of {name}", state["master"], param)
    if state.keys() - {"master"}:
        expected = _first_state(optimizer, group, param)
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
    groups = [
        {**optimizer.defaults, **group} for group in saved["param_groups"]
    ]  # it may be from another optimizer
    # torch keeps any tensor that already has the right dtype and device.
    own = {key: copy.deepcopy(state) for key, state in states.items() if state}
    optimizer.load_state_dict({**saved, "state": own, "param_groups": groups})
    for key, param in params.items():
        if (master := masters.stored(param)) is not None:
            master.copy_(values[key])


def _first_state(optimizer: Optimizer, group: State, param: Tensor) -> State:
    """The state that a parameter has after one step, from a trial on a stand-in for both."""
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
    # An optimizer from elsewhere may keep more than this copy has, so only torch's are tried.
    if type(optimizer).__module__.startswith("torch.optim."):
        type(optimizer).step.__wrapped__(twin)  # type: ignore[attr-defined]  # without its hooks
    return dict(twin.state[stand_in])
