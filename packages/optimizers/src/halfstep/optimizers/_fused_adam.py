"""The optimizer. Its formula is in adam.py."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.core.weight_storage import State
from halfstep.optimizers._fused_optimizer import FusedOptimizer
from halfstep.optimizers.adam import Adam, checked_adam
from halfstep.optimizers.base import Group
from halfstep.optimizers.formula import Formula


class FusedAdam(FusedOptimizer):
    """Adam and AdamW in one pass over memory, exact for 16-bit parameters.

    With gradient g, at a parameter's step t::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        p -= lr * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p)

    The moments are at least fp32. Under a loss scaler the same pass unscales and clips the
    gradients, or skips the step, without waiting for the device. Gradients are never written.

    Args:
        lr: a number or a one-element tensor. Under CUDA graph capture it must be a CUDA tensor.
        adam_w_mode: decay the weights as above. If False, add ``weight_decay * p`` to g instead.
        bias_correction: if False, leave out both ``1 - beta^t``.
        master_weights: update an fp32 master of each 16-bit parameter, so that small steps add
            up. A weight that is loaded or edited between steps replaces its master.

    Example::

        optimizer = FusedAdam(model.parameters(), lr=1e-3, weight_decay=0.01)
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    """

    state_keys = Adam.state_keys
    required_options = ("lr", "betas", "eps", "weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        master_weights: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "adam_w_mode": adam_w_mode,
            "bias_correction": bias_correction,
        }
        super().__init__(params, defaults, master_weights)

    def formula_of(self, group: Group) -> Formula:
        return checked_adam(group, decoupled=group["adam_w_mode"])

    def load_group(self, group: Group, options: Group, states: Mapping[Tensor, State]) -> None:
        if "decoupled_weight_decay" in options:  # torch's name for it
            options["adam_w_mode"] = options.pop("decoupled_weight_decay")
        super().load_group(group, options, states)
