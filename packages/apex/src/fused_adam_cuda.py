"""The function of Apex's Adam extension of 2019, for tensors on any device."""

from torch import Tensor

from apex._absent import explain_missing
from apex.multi_tensor_apply._update import update
from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Settings

__all__ = ["adam"]
__getattr__ = explain_missing(__name__)


def adam(
    p: Tensor,
    p_out: Tensor,
    m: Tensor,
    v: Tensor,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    scale: float | Tensor,
    step: int,
    eps_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Update ``p``, ``m`` and ``v`` in place from ``grad / scale``, by the formula of 2019.

    ``p_out`` receives the new ``p`` in its own dtype, unless it is empty or is ``p``.
    ``eps_mode`` 0 puts ``eps`` inside the square root, and 1 after it.
    """
    if eps_mode not in (0, 1):
        raise ValueError(f"eps_mode must be 0 or 1, got {eps_mode!r}")
    adam = Adam(beta1, beta2, eps, weight_decay, bias_correction=bool(bias_correction))
    adam.folds_corrections, adam.eps_inside_root = True, eps_mode == 0
    update(adam, Settings(lr, scale, step=int(step)), [grad], [p], [[m], [v]], [p_out])
