"""FusedSGD. Its formulas are in sgd.py."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.core.optimizer_state.weight_storage import State
from halfstep.optimizers._fused_optimizer import FusedOptimizer
from halfstep.optimizers.base import Group
from halfstep.optimizers.formula import Formula
from halfstep.optimizers.sgd import MomentumSgd, checked_sgd, sgd_state_keys


class FusedSGD(FusedOptimizer):
    """``torch.optim.SGD`` in one pass over memory, exact for 16-bit parameters.

    With gradient g::

        g += weight_decay * p
        b = momentum * b + (1 - dampening) * g    # at the first step, b = g
        p -= lr * (g + momentum * b if nesterov else b)

    It works under a loss scaler and in CUDA graphs as FusedAdam does. With no momentum there is no
    buffer.

    Args:
        foreach, fused: they choose among torch's implementations, so here they change nothing.
        master_weights: update an fp32 master of each 16-bit parameter.
    """

    state_keys = MomentumSgd.state_keys
    required_options = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
    required_state = state_keys  # torch's SGD counts no steps

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        master_weights: bool = True,
    ) -> None:
        if differentiable:
            raise ValueError("FusedSGD does not have differentiable=True; torch.optim.SGD does")
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults, master_weights)

    def formula_of(self, group: Group) -> Formula:
        return checked_sgd(group)

    def state_keys_of(self, group: Group | None) -> tuple[str, ...]:
        return sgd_state_keys(group)

    def load_group(self, group: Group, options: Group, states: Mapping[Tensor, State]) -> None:
        for param in group["params"]:
            if "momentum_buffer" in (saved := states[param]):  # so its first step is over
                saved.setdefault("step", 1)
        super().load_group(group, options, states)
