"""The steps of Adam, Adagrad and SGD. They leave the gradients as they are, unless they say so."""

from torch import Tensor

from apex.multi_tensor_apply._lists import TensorLists, checked
from apex.multi_tensor_apply._update import update
from halfstep.amp.kernels.norms import scaled_norms
from halfstep.optimizers.adagrad import DecayedAdagrad
from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Settings
from halfstep.optimizers.sgd import checked_sgd

ADAM_LISTS = "grads", "params", "exp_avgs", "exp_avg_sqs"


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
    grads, params, *moments = checked(flag, tensor_lists, *ADAM_LISTS)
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
    names = (*ADAM_LISTS, "masters") if len(tensor_lists) == 5 else ADAM_LISTS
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
