"""Apex's ops on lists of tensors, for any device.

Each takes ``(chunk_size, flag, tensor_lists, ...)``. halfstep chooses its own chunks, and the
result does not depend on them. ``flag`` is set to 1, and never cleared, when an input is not
finite or a tensor's norm is beyond fp32; no op waits for the device to find that out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.amp.tensor_norms import scaled_norms
from halfstep.core.checks import check_dense, check_float
from halfstep.core.tensors import moved, sum_dtype
from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Settings
from halfstep.optimizers.update import Update

__all__ = ["multi_tensor_adam", "multi_tensor_axpby", "multi_tensor_l2norm", "multi_tensor_scale"]

TensorLists = Sequence[Sequence[Tensor]]


def multi_tensor_scale(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, scale: float | Tensor
) -> None:
    """For ``[inputs, outputs]``: ``output = input * scale``, in any mix of dtypes."""
    inputs, outputs = _checked(flag, tensor_lists, "inputs", "outputs")
    if inputs:
        if not isinstance(scale, Tensor):
            scale = inputs[0].new_full((), scale, dtype=torch.float32)
        _report(flag, scaled_norms(inputs, outputs, scale.reshape(())).values)


def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """For ``[inputs]``: the L2 norm of all, of shape (1,), and with ``per_tensor`` that of each."""
    (inputs,) = _checked(flag, tensor_lists, "inputs")
    norms = scaled_norms(inputs).in_order() if inputs else flag.new_zeros(0, dtype=torch.float32)
    _report(flag, norms)
    total = scaled_norms([norms]).values if inputs else norms.new_zeros(1)
    return total, norms if per_tensor else norms.new_zeros(0)


@torch.no_grad()
def multi_tensor_axpby(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, a: float, b: float, which: int
) -> None:
    """For ``[xs, ys, outputs]``: ``output = a * x + b * y``.

    ``which`` says what the flag watches: 0 for x, 1 for y, -1 for both.
    """
    xs, ys, outputs = _checked(flag, tensor_lists, "xs", "ys", "outputs")
    watched = {0: xs, 1: ys, -1: [*xs, *ys]}.get(which)
    if watched is None:
        raise ValueError(f"which must be 0 for x, 1 for y or -1 for both, got {which!r}")
    if watched:
        _report(flag, scaled_norms(watched).values)
    for x, y, output in zip(xs, ys, outputs, strict=True):
        output.copy_((x.to(sum_dtype(x, y)) * a).add_(y, alpha=b))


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
    columns = _checked(flag, tensor_lists, "grads", "params", "exp_avgs", "exp_avg_sqs")
    adam = Adam(beta1, beta2, eps, weight_decay, bool(adam_w_mode), bool(bias_correction))
    rows = [(p, g, m, v, None, None) for g, p, m, v in zip(*columns, strict=True)]
    Update(rows, adam, Settings(lr, step=int(step))).run()


def _checked(flag: Tensor, tensor_lists: TensorLists, *names: str) -> TensorLists:
    check_dense("flag", flag)
    if len(tensor_lists) != len(names):
        raise ValueError(
            f"tensor_lists must be [{', '.join(names)}], got {len(tensor_lists)} lists"
        )
    firsts = tensor_lists[0]
    for name, tensors in zip(names, tensor_lists, strict=True):
        if len(tensors) != len(firsts):
            raise ValueError(f"there are {len(firsts)} {names[0]}, but {len(tensors)} {name}")
        for index, (tensor, first) in enumerate(zip(tensors, firsts, strict=True)):
            like = () if tensor is first else (first.device, first.shape)
            check_float(f"{name}[{index}]", tensor, *like)
    return tensor_lists


def _report(flag: Tensor, norms: Tensor) -> None:
    flag.masked_fill_(moved(~norms.isfinite().all(), flag.device), 1)
