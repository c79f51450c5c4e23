"""Apex's FusedAdagrad, on halfstep's kernels."""

from torch.optim.optimizer import ParamsT

from apex.optimizers._base import ApexOptimizer
from halfstep.optimizers.adagrad import DecayedAdagrad
from halfstep.optimizers.base import Group
from halfstep.optimizers.formula import Formula


class FusedAdagrad(ApexOptimizer):
    """With h the sum of all squared gradients so far::

        p -= lr * g / (sqrt(h) + eps)

    Args:
        adagrad_w_mode: add ``weight_decay * p`` to the update, not to the gradient.
    """

    state_keys = required_state = DecayedAdagrad.state_keys
    adagrad_w_mode, master_weights = 0, True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "eps": eps, "weight_decay": weight_decay}, set_grad_none
        )
        self.adagrad_w_mode = int(adagrad_w_mode)

    def formula_of(self, group: Group) -> Formula:
        for name in ("lr_decay", "maximize"):
            if group.get(name):
                raise ValueError(f"FusedAdagrad does not have {name}; torch.optim.Adagrad does")
        return DecayedAdagrad.checked(
            group["eps"], group["weight_decay"], bool(self.adagrad_w_mode)
        )
