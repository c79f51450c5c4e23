"""NovoGrad's step: SGD with momentum, on gradients divided by a running norm of each."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from apex.multi_tensor_apply._lists import TensorLists, check_per_tensor, checked, whole_norms
from apex.multi_tensor_apply._update import update
from halfstep.optimizers.adam import Adam, checked_adam
from halfstep.optimizers.formula import Settings
from halfstep.optimizers.sgd import MomentumSgd, Sgd

_ORDERS = {0: math.inf, 2: 2}


@dataclasses.dataclass
class NovoGrad:
    """The formula of FusedNovoGrad's docstring."""

    adam: Adam  # for its options
    grad_averaging: bool
    norm_type: int

    def __post_init__(self) -> None:
        if self.norm_type not in _ORDERS:
            raise ValueError(f"norm_type must be 2, or 0 for the maximum, got {self.norm_type!r}")

    def norms_of(self, grads: Sequence[Tensor]) -> list[Tensor]:
        return whole_norms(grads, _ORDERS[self.norm_type])

    @torch.no_grad()
    def step(
        self,
        columns: TensorLists,
        norms: Sequence[Tensor],
        running_norms: Sequence[Tensor],
        lr: float | Tensor,
        step: int,
        copies: Sequence[Tensor | None] = (),
    ) -> None:
        """``columns`` are the gradients, weights and momenta. ``norms`` are the gradients'.

        A weight that is a master has its 16-bit parameter in ``copies``.
        """
        copies = copies or [None] * len(norms)
        adam, (grads, weights, _) = self.adam, columns
        beta1, beta2, decay = adam.beta1, adam.beta2, adam.weight_decay
        first, second = (1 - beta**step if adam.bias_correction else 1 for beta in (beta1, beta2))
        share = 1 - beta1 if self.grad_averaging else 1.0
        sgd = MomentumSgd(1.0, beta1, share, False, 0.0 if adam.decoupled else decay, 0.0)
        if adam.decoupled and decay:  # a scale of inf zeroes the gradients
            update(
                Sgd(1.0, decay),
                Settings(lr, math.inf, refresh=True, step=1),
                grads,
                weights,
                [],
                copies,
            )
        for grad, weight, momentum, copy, norm, running in zip(
            *columns, copies, norms, running_norms, strict=True
        ):
            if self.norm_type == 2:
                running.copy_(torch.hypot(running * beta2**0.5, norm * (1 - beta2) ** 0.5))
            else:
                running.mul_(beta2).add_(norm, alpha=1 - beta2)
            divisor = running / second**0.5 + adam.eps
            rate, scale = (lr / divisor, 1.0) if adam.decoupled else (lr, divisor)
            # SGD's first step would not dampen the gradient.
            settings = Settings(rate / first, scale, refresh=True, step=2)
            update(sgd, settings, [grad], [weight], [[momentum]], [copy])


def multi_tensor_novograd(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    grad_norms: Tensor,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    moment_mode: int,
    norm_type: int,
) -> None:
    """For ``[grads, params, exp_avgs]``: a step of FusedNovoGrad. It ignores ``flag``.

    ``grad_norms`` has each tensor's running norm. A ``moment_mode`` of 0 is ``reg_inside_moment``.
    """
    columns = checked(flag, tensor_lists, "grads", "params", "exp_avgs")
    check_per_tensor("grad_norms", grad_norms, columns[0])
    if step < 1:
        raise ValueError(f"step must be at least 1, got {step}")
    options = dict(eps=eps, weight_decay=weight_decay, bias_correction=bias_correction)
    adam = checked_adam({"betas": (beta1, beta2), **options}, bool(moment_mode))
    novograd = NovoGrad(adam, bool(grad_averaging), norm_type)
    norms = novograd.norms_of(columns[0])
    novograd.step(columns, norms, grad_norms.detach().unbind(), lr, int(step))
