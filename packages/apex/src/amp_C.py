"""Apex's ops on lists of tensors, for any device.

Each takes ``(chunk_size, flag, tensor_lists, ...)``. halfstep chooses its own chunks, and the
result does not depend on them. The ops that scale or measure set ``flag`` to 1, and never clear it,
when an input is not finite or a tensor's norm is beyond fp32. No op waits for the device.
"""

import torch
from torch import Tensor

from apex.multi_tensor_apply._lists import TensorLists, checked
from apex.multi_tensor_apply._novograd import multi_tensor_novograd
from apex.multi_tensor_apply._optimizers import (
    multi_tensor_adagrad,
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_lamb,
    multi_tensor_lamb_mp,
    multi_tensor_lamb_stage1_cuda,
    multi_tensor_lamb_stage2_cuda,
    multi_tensor_sgd,
)
from halfstep.amp.kernels.norms import scaled_norms
from halfstep.core.checks import check_dense
from halfstep.core.tensors import moved, sum_dtype

__all__ = [
    "multi_tensor_adagrad",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_axpby",
    "multi_tensor_l2norm",
    "multi_tensor_l2norm_mp",
    "multi_tensor_l2norm_scale",
    "multi_tensor_lamb",
    "multi_tensor_lamb_mp",
    "multi_tensor_lamb_stage1_cuda",
    "multi_tensor_lamb_stage2_cuda",
    "multi_tensor_novograd",
    "multi_tensor_scale",
    "multi_tensor_sgd",
    "multi_tensor_unscale_l2norm",
    "update_scale_hysteresis",
]

multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


Norms = tuple[Tensor, Tensor]


def multi_tensor_scale(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, scale: float | Tensor
) -> None:
    """For ``[inputs, outputs]``: ``output = input * scale``, in any mix of dtypes."""
    inputs, outputs = checked(flag, tensor_lists, "inputs", "outputs")
    if inputs:
        if not isinstance(scale, Tensor):
            scale = inputs[0].new_full((), scale, dtype=torch.float32)
        _report(flag, scaled_norms(inputs, outputs, scale.reshape(())).values)


def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = False
) -> Norms:
    """For ``[inputs]``: the L2 norm of all, of shape (1,), and with ``per_tensor`` that of each."""
    return _norms(flag, tensor_lists, None, per_tensor)


def multi_tensor_l2norm_mp(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = False
) -> Norms:
    """As :func:`multi_tensor_l2norm`, but the norms are 0 if ``flag`` was set before the call."""
    check_dense("flag", flag)
    was_set = flag.any()
    total, each = _norms(flag, tensor_lists, None, per_tensor)
    was_set = moved(was_set, total.device)
    return total.masked_fill(was_set, 0), each.masked_fill(was_set, 0)


def multi_tensor_unscale_l2norm(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    inv_scale: Tensor,
    per_tensor: bool | None = False,
) -> Norms:
    """For ``[inputs]``: the norms of ``input * inv_scale``. The inputs do not change."""
    return _norms(flag, tensor_lists, inv_scale.reshape(()), per_tensor)


def multi_tensor_l2norm_scale(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    scale: float | Tensor,
    per_tensor: bool | None = False,
) -> Norms:
    """For ``[inputs, outputs]``: ``output = input * scale``. The norms are those of the inputs."""
    inputs, _ = checked(flag, tensor_lists, "inputs", "outputs")
    norms = _norms(flag, [inputs], None, per_tensor)
    multi_tensor_scale(chunk_size, flag, tensor_lists, scale)
    return norms


@torch.no_grad()
def multi_tensor_axpby(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, a: float, b: float, which: int
) -> None:
    """For ``[xs, ys, outputs]``: ``output = a * x + b * y``.

    ``which`` says what is checked for overflow: 0 for x, 1 for y, -1 for both.
    """
    xs, ys, outputs = checked(flag, tensor_lists, "xs", "ys", "outputs")
    checked_lists = {0: xs, 1: ys, -1: [*xs, *ys]}.get(which)
    if checked_lists is None:
        raise ValueError(f"which must be 0 for x, 1 for y or -1 for both, got {which!r}")
    if checked_lists:
        _report(flag, scaled_norms(checked_lists).values)
    for x, y, output in zip(xs, ys, outputs, strict=True):
        output.copy_((x.to(sum_dtype(x, y)) * a).add_(y, alpha=b))


@torch.no_grad()
def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """GradScaler's update, in place. The scale falls from the ``hysteresis``-th overflow in a row.

    Each tensor has one element. Returns ``current_scale``.
    """
    for name, tensor in (
        ("current_scale", current_scale),
        ("growth_tracker", growth_tracker),
        ("hysteresis_tracker", hysteresis_tracker),
        ("found_inf", found_inf),
    ):
        check_dense(name, tensor, getattr(current_scale, "device", None))
        if tensor.numel() != 1:
            raise ValueError(f"{name} must have one element, got {tensor.numel()}")
    overflowed, scale = found_inf.reshape(()) != 0, current_scale.reshape(())
    patience = torch.where(overflowed, hysteresis_tracker - 1, hysteresis)
    good_steps = torch.where(overflowed, 0, growth_tracker + 1)
    grown, lowered = (
        (scale.double() * by).to(scale.dtype) for by in (growth_factor, backoff_factor)
    )
    lowered.masked_fill_(lowered < torch.finfo(scale.dtype).tiny, 0)  # Apex has no subnormals
    is_due = good_steps == growth_interval
    scale = torch.where(is_due & grown.isfinite() & ~overflowed, grown, scale)
    scale = torch.where(overflowed & (patience <= 0), lowered, scale)
    current_scale.copy_(scale.view_as(current_scale))
    growth_tracker.copy_(good_steps.masked_fill_(is_due, 0))
    hysteresis_tracker.copy_(patience)
    return current_scale


def _norms(
    flag: Tensor, tensor_lists: TensorLists, multiplier: Tensor | None, per_tensor: bool | None
) -> Norms:
    (inputs,) = checked(flag, tensor_lists, "inputs")
    if not inputs:
        return flag.new_zeros(1, dtype=torch.float32), flag.new_zeros(0, dtype=torch.float32)
    norms = scaled_norms(inputs, None, multiplier).in_order()
    _report(flag, norms)
    return scaled_norms([norms]).values, norms if per_tensor else norms.new_zeros(0)


def _report(flag: Tensor, norms: Tensor) -> None:
    flag.masked_fill_(moved(~norms.isfinite().all(), flag.device), 1)
