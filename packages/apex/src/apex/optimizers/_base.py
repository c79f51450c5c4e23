"""The base class of Apex's optimizers, and their helpers for step counts on the device."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.core.optimizer_state.moment_storage import expanded
from halfstep.core.optimizer_state.optimizer_kind import MODES_KEY, modes_to_save
from halfstep.core.optimizer_state.weight_storage import State
from halfstep.core.tensors import moved, sum_dtype
from halfstep.core.torch_private import given_grad_scaler
from halfstep.optimizers.base import BaseOptimizer, Group, Plan, evaluate, own_step
from halfstep.optimizers.formula import Formula, Settings
from halfstep.optimizers.update import Row, Update

Closure = Callable[[], Any] | None


class ApexOptimizer(BaseOptimizer):
    """Counts steps per group, and creates state at the first step or under MixedPrecision."""

    def __init__(
        self, params: ParamsT, defaults: Group, set_grad_none: bool, amsgrad: bool = False
    ) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not have amsgrad=True")
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def __getstate__(self) -> dict[str, Any]:
        # torch leaves out all attributes, and Apex keeps options in some.
        options = {k: v for k, v in vars(self).items() if isinstance(v, (int, Tensor))}
        return options | super().__getstate__()

    @own_step
    def step(self, closure: Closure = None, **options: Any) -> Any:
        """Take one step. An optimizer that unscales by itself also reads ``grad_scaler=scaler``.

        GradScaler has deprecated steps whose signature names that argument, so this one does not.
        """
        scaler = options.pop("grad_scaler", None)
        if given := [name for name, value in options.items() if value is not None]:
            raise TypeError(f"{type(self).__name__}.step does not have {', '.join(given)}")
        if scaler is None:
            return super().step(closure)
        loss = evaluate(closure)
        with given_grad_scaler(self, scaler):
            super().step()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Apex's layout. Each group also names the modes that are not at their defaults."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group[MODES_KEY] = modes_to_save(self)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # As in torch's method: subclasses upgrade an old state here.
        self.__setstate__({"state": self.state, "param_groups": self.param_groups})

    def load_group(self, group: Group, options: Group, states: Mapping[Tensor, State]) -> None:
        """As in torch, saved options replace all of ours. A subclass's own state is kept."""
        for key in group.keys() - {"params", "param_names"}:
            del group[key]
        group.update(self.defaults | options)
        for param in group["params"]:
            self.state.pop(param, None)
            for key, value in expanded(states[param]).items():
                if key == "remainder":  # it becomes a master, or is dropped, at the next step
                    value = value.to(param.device, copy=True)
                elif isinstance(value, Tensor) and value.shape == param.shape:
                    value = torch.empty_like(param, dtype=sum_dtype(param)).copy_(value)
                else:
                    value = int(value) if key == "step" else copy.deepcopy(value)
                self.state[param][key] = value
        self._adopt_steps(group)

    def _adopt_steps(self, group: Group) -> None:
        """Move the counts from the parameters, where torch has them, to the group."""
        states = [self.state[param] for param in group["params"] if param in self.state]
        steps = [state.pop("step") for state in states if "step" in state]
        if steps or "step" in group:
            group["step"] = int(group.get("step", max(steps, default=0)))


def keep_on_device(group: Group, defaults: Group) -> None:
    """Make a group's ``lr`` and ``step`` tensors on its parameters' device."""
    if group["params"]:
        device = group["params"][0].device
        lr, step = group["lr"], group.get("step", 0)
        if lr is defaults["lr"] and isinstance(lr, Tensor):
            lr = lr.clone()  # a scheduler fills each group's lr in place
        group["lr"] = torch.as_tensor(lr, dtype=torch.float32, device=device)
        group["step"] = torch.as_tensor(step, dtype=torch.int32, device=device).view(1)


def counted_on_device(rows: list[Row], formula: Formula, settings: Settings, step: Tensor) -> Plan:
    """A group's update, which advances ``step`` unless it is skipped."""
    # The kernels advance a counter for each tensor, so each gets a copy of the group's.
    devices = {row[0].device for row in rows}
    counters = {to: iter(moved(step, to).float().repeat(len(rows))) for to in devices}
    rows = [(*row[:-1], next(counters[row[0].device])) for row in rows]
    taken = 1 if settings.found_inf is None else moved(settings.found_inf, step.device) == 0
    return [Update(rows, formula, settings).run, lambda: step.add_(taken)]
