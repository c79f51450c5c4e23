"""torch's ``clip_grad_norm_``, with the L2 norm taken in fp32 and in one pass."""

from collections.abc import Iterable

import torch
from torch import Tensor

from halfstep.amp.kernels.norms import scaled_norms, total_norm
from halfstep.core.tensors import is_distributed

_EPS = 1e-6


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients so that their norm is at most ``max_norm``. Returns the old norm."""
    params = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    grads = [param.grad for param in params if param.grad is not None]
    if float(norm_type) != 2 or not grads or any(is_distributed(g) or g.is_sparse for g in grads):
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite)
    norm = total_norm(grads)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the gradients' norm is non-finite ({norm.item()}), so it cannot be clipped"
        )
    scaled_norms(grads, grads, (float(max_norm) / (norm + _EPS)).clamp(max=1))
    return norm
