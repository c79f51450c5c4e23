"""FusedLAMB. Its formula is in lamb.py."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.core.optimizer_state.step_protocol import Handover
from halfstep.core.tensors import local_shard, moved
from halfstep.optimizers._fused_optimizer import FusedOptimizer
from halfstep.optimizers.base import Group
from halfstep.optimizers.formula import Formula, Settings
from halfstep.optimizers.gradient_norm import clipping_divisor, gradient_norm
from halfstep.optimizers.lamb import Lamb, checked_lamb


class FusedLAMB(FusedOptimizer):
    """LAMB (You et al., 2019): Adam's update, rescaled for each tensor to the norm of its weights.

    With FusedAdam's moments m and v of the clipped gradient, at a parameter's step t::

        u = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p
        p -= lr * |p| / |u| * u

    The ratio is 1 where either norm is 0 or its square overflows. Norms are over all shards. It
    works under a loss scaler and in CUDA graphs as FusedAdam does, and shares its other arguments.

    Args:
        grad_averaging: if False, the whole gradient is added to the first moment.
        max_grad_norm: clip the gradients of all groups together to this norm; 0 or None does not.
        use_nvlamb: rescale in groups with no weight decay too.
    """

    state_keys = Lamb.state_keys
    required_options = ("lr", "betas", "eps", "weight_decay", "grad_averaging")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        master_weights: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "adam_w_mode": adam_w_mode,
            "bias_correction": bias_correction,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
            "use_nvlamb": use_nvlamb,
        }
        super().__init__(params, defaults, master_weights)

    def formula_of(self, group: Group) -> Formula:
        return checked_lamb(group, group["adam_w_mode"], group["use_nvlamb"])

    def complete_handover(self, handover: Handover) -> Handover:
        """Add the gradient norm. amp's is reused, unless user code may have changed gradients."""
        is_known = handover.grad_norm is not None and not self.runs_user_code(self.step)
        if is_known or not any(group["max_grad_norm"] for group in self.param_groups):
            return handover
        rows = [row for group in self.param_groups for row in self.rows_of(group, handover)]
        norm = gradient_norm(rows, handover.grad_scale) if rows else None
        return handover._replace(grad_norm=norm, max_norm=None)

    def settings_of(self, group: Group, handover: Handover) -> Settings:
        settings = super().settings_of(group, handover)
        norm, limit, earlier_limit = handover.grad_norm, group["max_grad_norm"], handover.max_norm
        if norm is None or not limit or (earlier_limit is not None and earlier_limit <= limit):
            return settings
        divisor = clipping_divisor(norm.clamp(max=earlier_limit) if earlier_limit else norm, limit)
        if handover.grad_scale is not None:
            divisor = divisor * moved(local_shard(handover.grad_scale), divisor.device)
        return settings._replace(grad_scale=divisor)
