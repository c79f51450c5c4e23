"""``amp_C``'s steps of Adam, Adagrad, SGD and LAMB. Unless noted, they do not change gradients."""

import torch
from torch import Tensor

from apex.multi_tensor_apply._lists import TensorLists, check_per_tensor, checked
from apex.multi_tensor_apply._update import update
from halfstep.amp.kernels.norms import scaled_norms
from halfstep.core.tensors import sum_dtype
from halfstep.optimizers.adagrad import DecayedAdagrad
from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Settings
from halfstep.optimizers.lamb import Lamb
from halfstep.optimizers.sgd import checked_sgd

_ADAM_LISTS = "grads", "params", "exp_avgs", "exp_avg_sqs"


def multi_tensor_adam(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    adam_w_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """For ``[grads, params, exp_avgs, exp_avg_sqs]``: one step of Adam. It ignores ``flag``."""
    grads, params, *moments = checked(flag, tensor_lists, *_ADAM_LISTS)
    adam = Adam(beta1, beta2, eps, weight_decay, bool(adam_w_mode), bool(bias_correction))
    update(adam, Settings(lr, step=int(step)), grads, params, moments)


def multi_tensor_adam_capturable(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    adam_w_mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
) -> None:
    """Adam on ``grad * inv_scale``, unless ``flag`` is set. The gradients are left unscaled.

    A fifth list holds fp32 masters, which are updated and then rounded into the parameters.
    """
    names = (*_ADAM_LISTS, "masters") if len(tensor_lists) == 5 else _ADAM_LISTS
    grads, params, first, second, *masters = checked(flag, tensor_lists, *names)
    weights, copies = (masters[0], params) if masters else (params, None)
    adam = Adam(beta1, beta2, eps, weight_decay, bool(adam_w_mode), bool(bias_correction))
    settings = Settings(lr, inv_scale.reciprocal(), flag)
    update(adam, settings, grads, weights, [first, second], copies, step)
    if grads:
        scaled_norms(grads, grads, inv_scale.reshape(()).where(flag.reshape(()) == 0, 1))


def multi_tensor_adagrad(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    lr: float | Tensor,
    eps: float,
    adagrad_w_mode: int,
    weight_decay: float,
) -> None:
    """For ``[grads, params, sums]``: one step of FusedAdagrad. It ignores ``flag``."""
    grads, params, sums = checked(flag, tensor_lists, "grads", "params", "sums")
    formula = DecayedAdagrad.checked(eps, weight_decay, bool(adagrad_w_mode))
    update(formula, Settings(lr, step=1), grads, params, [sums])


def multi_tensor_sgd(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    weight_decay: float,
    momentum: float,
    dampening: float,
    lr: float | Tensor,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
) -> None:
    """For ``[grads, params, momenta]``: FusedSGD on ``grad * scale``, unless ``flag`` is set.

    A fourth list receives the new parameters, rounded.
    """
    names = ("grads", "params", "momenta", "copies")[: 4 if len(tensor_lists) == 4 else 3]
    grads, params, momenta, *copies = checked(flag, tensor_lists, *names)
    options = dict(momentum=momentum, dampening=dampening, weight_decay=weight_decay)
    formula = checked_sgd({**options, "nesterov": nesterov}, wd_after_momentum)
    if first_run and momentum:  # callers pass buffers that they have not filled
        for buffer in momenta:
            buffer.detach().masked_fill_(flag.reshape(()) == 0, 0)
    divisor = 1 / scale if scale else float("inf")
    settings = Settings(lr, divisor, flag, step=1 if first_run else 2)
    update(
        formula, settings, grads, params, [momenta] if momentum else [], next(iter(copies), None)
    )


def multi_tensor_lamb(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    adam_w_mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = False,
) -> None:
    """For ``[grads, params, exp_avgs, exp_avg_sqs]``: a step of FusedLAMB. It ignores ``flag``."""
    grads, params, *moments = checked(flag, tensor_lists, *_ADAM_LISTS)
    adam = Adam(beta1, beta2, eps, weight_decay, bool(adam_w_mode), bool(bias_correction))
    lamb = Lamb(adam, bool(grad_averaging), bool(weight_decay or use_nvlamb))
    settings = Settings(lr, _divisor(global_grad_norm, max_grad_norm), step=int(step))
    update(lamb, settings, grads, params, moments)


def multi_tensor_lamb_mp(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    adam_w_mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: Tensor,
    use_nvlamb: bool | None,
    found_inf: Tensor,
    inv_scale: Tensor,
) -> None:
    """LAMB on ``grad * inv_scale``, unless ``flag`` or ``found_inf`` is set.

    Both norms are those of scaled gradients. A fifth list receives the new parameters, rounded.
    """
    names = (*_ADAM_LISTS, "copies") if len(tensor_lists) == 5 else _ADAM_LISTS
    grads, params, first, second, *copies = checked(flag, tensor_lists, *names)
    adam = Adam(beta1, beta2, eps, weight_decay, bool(adam_w_mode), bool(bias_correction))
    lamb = Lamb(adam, bool(grad_averaging), bool(weight_decay or use_nvlamb))
    divisor = _divisor(global_grad_norm, max_grad_norm) / inv_scale
    settings = Settings(lr, divisor, flag.any() | found_inf.any())
    update(lamb, settings, grads, params, [first, second], next(iter(copies), None), step)


@torch.no_grad()
def multi_tensor_lamb_stage1_cuda(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    per_tensor_decay: Tensor,
    step: int,
    beta1: float,
    beta2: float,
    eps: float,
    global_grad_norm: float | Tensor,
    max_global_grad_norm: float,
) -> None:
    """For ``[grads, params, exp_avgs, exp_avg_sqs, updates]``: write AdamW's direction to updates.

    NVIDIA's BERT uses the two stages. The parameters do not change. ``step`` counts from 0.
    """
    grads, params, first, second, updates = checked(flag, tensor_lists, *_ADAM_LISTS, "updates")
    check_per_tensor("per_tensor_decay", per_tensor_decay, params)
    # With lr=-1, the Adam kernel adds its direction to the tensors that are passed as weights.
    directions = [
        p.to(sum_dtype(p)) * decay for p, decay in zip(params, per_tensor_decay, strict=True)
    ]
    divisor = _divisor(global_grad_norm, max_global_grad_norm)
    settings = Settings(-1.0, divisor, step=int(step) + 1)
    update(Adam(beta1, beta2, eps, 0.0), settings, grads, directions, [first, second])
    for target, direction in zip(updates, directions, strict=True):
        target.copy_(direction)


@torch.no_grad()
def multi_tensor_lamb_stage2_cuda(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor,
    lr: float,
    weight_decay: float | None = None,
    use_nvlamb: bool | None = False,
) -> None:
    """For ``[params, updates]``: ``param -= lr * param_norm / update_norm * update``.

    The ratio is 1 where a norm is 0; and with a ``weight_decay`` of 0, unless ``use_nvlamb``.
    """
    params, updates = checked(flag, tensor_lists, "params", "updates")
    check_per_tensor("per_tensor_param_norm", per_tensor_param_norm, params)
    check_per_tensor("per_tensor_update_norm", per_tensor_update_norm, params)
    rescales = (per_tensor_param_norm != 0) & (per_tensor_update_norm != 0)
    rescales &= weight_decay != 0 or bool(use_nvlamb)
    rates = (per_tensor_param_norm / per_tensor_update_norm).where(rescales, 1) * lr
    for param, direction, rate in zip(params, updates, rates, strict=True):
        param.sub_(direction.to(sum_dtype(param)) * rate)


def _divisor(norm: float | Tensor, max_norm: float | Tensor) -> Tensor:
    """The divisor that clips gradients with this norm. A limit of 0 does not clip."""
    excess = torch.as_tensor(norm) / max_norm
    return excess.where((excess > 1) & (max_norm > 0), 1)
