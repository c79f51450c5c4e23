"""The formulas of SGD, without momentum and with it, and the checks of their options."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep.core.checks import check_finite
from halfstep.optimizers.formula import Formula, stepped, with_decay

__all__ = ["MomentumSgd", "Sgd", "checked_sgd", "sgd_state_keys"]


@dataclasses.dataclass
class Sgd(Formula):
    name = "sgd"
    state_keys = ()

    sign: float  # of the gradient
    weight_decay: float

    def apply(
        self, weight: Tensor, grad: Tensor, *state: Tensor, lr: float | Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        change = with_decay(grad if self.sign == 1 else -grad, weight, self.weight_decay)
        return [stepped(weight, change, lr)]

    def for_probe(self) -> Formula:
        return Sgd(-1.0, 0.1)


@dataclasses.dataclass
class MomentumSgd(Formula):
    name = "momentum_sgd"
    state_keys = ("momentum_buffer",)

    sign: float
    momentum: float
    one_minus_dampening: float
    nesterov: bool
    early_decay: float  # is added to the gradient
    late_decay: float  # is added to the update, and so gains no momentum

    def apply(
        self, weight: Tensor, grad: Tensor, *state: Tensor, lr: float | Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        grad = taken = with_decay(grad if self.sign == 1 else -grad, weight, self.early_decay)
        if self.one_minus_dampening != 1:  # the first gradient is not dampened
            taken = grad * step.new_ones(()).where(step == 1, self.one_minus_dampening)
        buffer = taken.add(state[0], alpha=self.momentum)
        change = grad.add(buffer, alpha=self.momentum) if self.nesterov else buffer
        return stepped(weight, with_decay(change, weight, self.late_decay), lr), buffer

    def for_probe(self) -> Formula:
        return MomentumSgd(-1.0, 0.8, 0.7, True, 0.1, 0.2)


def sgd_state_keys(group: Mapping[str, Any] | None) -> tuple[str, ...]:
    """Only a group with momentum keeps a buffer."""
    return MomentumSgd.state_keys if group is not None and group["momentum"] else ()


def checked_sgd(group: Mapping[str, Any], decays_late: bool = False) -> Formula:
    """The formula for a parameter group's options."""
    for name in ("momentum", "dampening", "weight_decay"):
        check_finite(name, group[name], 0)
    momentum, dampening, decay = group["momentum"], group["dampening"], group["weight_decay"]
    if group["nesterov"] and (momentum == 0 or dampening != 0):
        raise ValueError("nesterov needs a momentum above 0 and no dampening")
    sign = -1.0 if group.get("maximize") else 1.0
    if not momentum:
        return Sgd(sign, decay)
    decays = (0.0, decay) if decays_late else (decay, 0.0)
    return MomentumSgd(sign, momentum, 1 - dampening, bool(group["nesterov"]), *decays)
