"""The formula of Apex's FusedAdagrad: a constant rate, and either kind of weight decay."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from halfstep.core.checks import check_finite
from halfstep.optimizers.formula import Formula, stepped, with_decay

__all__ = ["DecayedAdagrad"]


@dataclasses.dataclass
class DecayedAdagrad(Formula):
    name = "decayed_adagrad"
    state_keys = ("sum",)

    eps: float
    l2_decay: float  # is added to the gradient
    decoupled_decay: float  # is added to the update

    @classmethod
    def checked(cls, eps: float, weight_decay: float, decoupled: bool) -> "DecayedAdagrad":
        check_finite("eps", eps, 0)
        check_finite("weight_decay", weight_decay, 0)
        return cls(eps, 0.0, weight_decay) if decoupled else cls(eps, weight_decay, 0.0)

    def apply(
        self, weight: Tensor, grad: Tensor, *state: Tensor, lr: float | Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        grad = with_decay(grad, weight, self.l2_decay)
        squares = state[0].addcmul(grad, grad)
        change = with_decay(grad / squares.sqrt().add_(self.eps), weight, self.decoupled_decay)
        return stepped(weight, change, lr), squares

    def for_probe(self) -> Formula:
        return DecayedAdagrad(1e-3, 0.1, 0.2)
