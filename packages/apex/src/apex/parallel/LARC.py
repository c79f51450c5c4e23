"""Layer-wise adaptive rates (You et al., 2017) around any optimizer."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex.multi_tensor_apply._lists import whole_norms
from halfstep.core.checks import check_dense, check_finite
from halfstep.core.tensors import local_shard, placed_like, sum_dtype

__all__ = ["LARC"]


class LARC:
    """Rewrites each gradient, and then steps ``optimizer`` with no weight decay::

        rate = trust_coefficient * |p| / (|g| + weight_decay * |p| + eps)
        g = (g + weight_decay * p) * rate

    A tensor whose norm or gradient is 0 keeps its gradient. Other attributes are the optimizer's.

    Args:
        clip: multiply by ``min(rate / lr, 1)``, so that a tensor's rate is at most ``lr``.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        check_finite("trust_coefficient", trust_coefficient, 0)
        check_finite("eps", eps, 0)
        self.optim = optimizer
        self.trust_coefficient, self.clip, self.eps = trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        # GradScaler must unscale the gradients itself, since their norms are taken before the step.
        if name.startswith("_") and name != "_amp_stash":
            raise AttributeError(f"'LARC' object has no attribute {name!r}")
        return getattr(self.optim, name)

    def __repr__(self) -> str:
        return repr(self.optim)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def step(self) -> None:
        if (accumulator := getattr(self.optim, "_amp_stash", None)) is not None:
            accumulator.unscale_pending()
            accumulator.refresh_masters()
        groups = self.param_groups
        stepped = [[p for p in dict.fromkeys(g["params"]) if p.grad is not None] for g in groups]
        for param in (param for params in stepped for param in params):
            check_dense("each gradient of LARC", param.grad)
        for group, params in zip(groups, stepped, strict=True):
            self._rescale(params, group["lr"], group.get("weight_decay", 0))
        decays = [(group, group["weight_decay"]) for group in groups if "weight_decay" in group]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay

    @torch.no_grad()
    def _rescale(self, params: list[Any], lr: float | Tensor, decay: float) -> None:
        for param in params:
            param.grad = placed_like(param.grad, param)
        grads = [param.grad for param in params]
        for param, grad, norm, grad_norm in zip(
            params, grads, whole_norms(params), whole_norms(grads), strict=True
        ):
            rate = self.trust_coefficient * norm / (grad_norm + decay * norm + self.eps)
            rate = (rate / lr).clamp(max=1) if self.clip else rate
            grad, is_adapted = local_shard(grad), (norm != 0) & (grad_norm != 0) & norm.isfinite()
            adapted = grad.to(sum_dtype(grad)).add(local_shard(param), alpha=decay).mul_(rate)
            grad.copy_(adapted.where(is_adapted, grad))
