"""The arguments that every backend's ``adam`` takes."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Columns(NamedTuple):
    """Parallel, non-empty lists of contiguous tensors on one device, with one dtype a list."""

    weights: Sequence[Tensor]
    grads: Sequence[Tensor]  # only read
    exp_avgs: Sequence[Tensor]  # fp32, or float64 with float64 weights
    exp_avg_sqs: Sequence[Tensor]
    copies: Sequence[Tensor]  # receive the new weights, rounded; or an empty list
    steps: Sequence[Tensor]  # fp32 scalars that count the steps; or an empty list


class Settings(NamedTuple):
    """One step of Adam. Tensors are fp32 scalars on the device of the weights.

    With g = grad / grad_scale, c1 = 1 - beta1^step and c2 = 1 - beta2^step::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        w -= lr * (m / c1 / (sqrt(v / c2) + eps) + weight_decay * w)
    """

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool = True  # if not, weight_decay * w is added to g instead
    bias_correction: bool = True  # if not, c1 = c2 = 1
    grad_scale: float | Tensor = 1.0
    found_inf: Tensor | None = None  # where not zero, nothing changes
    refresh: bool = False  # a copy that is not its weight, rounded, replaces that weight first
    step: int = 0  # the number of this step, from 1, for weights that have no counter
    # Apex's formula of 2019: w -= lr * sqrt(c2) / c1 * (m / (sqrt(v) + eps) + weight_decay * w)
    folds_corrections: bool = False
    eps_inside_root: bool = False  # sqrt(v + eps) in place of sqrt(v), and no eps after it
