"""What Apex's optimizers share: state that stays in fp32, and ``set_grad_none``."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from halfstep.core.checks import check_float, check_number
from halfstep.core.saved_state import check_fits, check_keys, saved_number
from halfstep.core.tensors import sum_dtype

Group = dict[str, Any]
Closure = Callable[[], Any] | None


class WideStateOptimizer(Optimizer):
    """State is at least fp32, whatever the parameters are, and loading does not round it."""

    _required_state: tuple[str, ...] = ()  # a parameter's saved state has all of these or none

    def __init__(self, params: ParamsT, defaults: Group, set_grad_none: bool) -> None:
        self._check_options(defaults)
        if not isinstance(defaults["lr"], Tensor):  # later, a schedule may end a little below 0
            check_number("lr", defaults["lr"], 0)
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def __getstate__(self) -> dict[str, Any]:
        # torch leaves out all attributes, and Apex keeps options in some.
        options = {k: v for k, v in vars(self).items() if isinstance(v, (int, Tensor))}
        return options | super().__getstate__()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a state of Apex's or torch's. One that does not fit changes nothing."""
        states = self._read_states(state_dict)
        # torch's method would round the state to the dtype of the parameters.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(states)
        for group in self.param_groups:
            for key, default in self.defaults.items():
                group.setdefault(key, default)
            self._adopt_steps(group)

    def _check_options(self, group: Group) -> None:
        """Refuse a group's bad options."""

    def _adopt_steps(self, group: Group) -> None:
        """Apex counts steps by group, where torch counts by parameter."""
        states = [self.state[param] for param in group["params"] if param in self.state]
        steps = [state.pop("step") for state in states if "step" in state]
        if steps or "step" in group:
            group["step"] = int(group.get("step", max(steps, default=0)))

    def _read_states(self, saved: Mapping[str, Any]) -> dict[Tensor, dict[str, Any]]:
        check_keys("the optimizer state", saved, ("state", "param_groups"))
        theirs = [len(group["params"]) for group in saved["param_groups"]]
        ours = [len(group["params"]) for group in self.param_groups]
        if theirs != ours:
            raise ValueError(f"the saved groups have {theirs} parameters, but these have {ours}")
        states = {}
        for their_group, group in zip(saved["param_groups"], self.param_groups, strict=True):
            self._check_options(self.defaults | their_group)
            for key, param in zip(their_group["params"], group["params"], strict=True):
                if entry := saved["state"].get(key):
                    check_keys(f"the saved state of parameter {key}", entry, self._required_state)
                    states[param] = {
                        name: _read_value(
                            f"the saved {name} of parameter {key}", name, value, param
                        )
                        for name, value in entry.items()
                        if value is not None
                    }
        return states

    def _trained(self, group: Group) -> list[Tensor]:
        """Check a group, and return each of its parameters that has a gradient, once."""
        self._check_options(group)
        params = [param for param in dict.fromkeys(group["params"]) if param.grad is not None]
        for param in params:
            check_float(f"each gradient given to {type(self).__name__}", param.grad)
        return params

    def _wide_state(self, param: Tensor, key: str) -> Tensor:
        """A state tensor that starts as zeros, and follows a parameter that has moved."""
        state, dtype = self.state[param], sum_dtype(param)
        value: Tensor | None = state.get(key)
        if value is None:
            value = state[key] = torch.zeros_like(param, dtype=dtype)
        elif value.dtype != dtype or value.device != param.device:
            value = state[key] = value.to(param.device, dtype)
        return value


def _read_value(description: str, name: str, value: Any, param: Tensor) -> Any:
    if name == "step":
        return int(saved_number(description, value))
    if not isinstance(value, Tensor):
        return value
    check_fits(description, value, param)
    return torch.empty_like(param, dtype=sum_dtype(param)).copy_(value.detach())


def evaluate(closure: Closure) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def refuse_amsgrad(optimizer: Optimizer, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{type(optimizer).__name__} does not have amsgrad=True")


def widened(tensors: list[Any]) -> list[Tensor]:
    """At least fp32. A tensor that already is comes back itself, not as a copy."""
    return [tensor.to(sum_dtype(tensor)) for tensor in tensors]


def write_back(params: list[Tensor], weights: list[Tensor]) -> None:
    """Round the updated ``widened(params)`` into the parameters."""
    for param, weight in zip(params, weights, strict=True):
        if weight is not param:
            param.copy_(weight)
