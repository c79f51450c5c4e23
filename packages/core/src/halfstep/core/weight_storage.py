"""How a weight is kept."""

import torch
from torch import Tensor

from halfstep.core.tensors import is_plain


def refresh_master(master: Tensor, param: Tensor, rounded: Tensor | None = None) -> None:
    """Take over each weight that is no longer its master, rounded: it was loaded or edited.

    Values are compared because an edit through ``.data`` leaves no other trace.
    """
    if rounded is None:
        rounded = master.to(param.dtype)
    if not (param.is_cpu and is_plain(param) and _same_bits(rounded, param)):
        master.copy_(torch.where(rounded == param, master, param))


def _same_bits(first: Tensor, second: Tensor) -> bool:
    # torch.equal takes one element at a time, so it is given elements as wide as possible.
    if all(
        tensor.is_contiguous()
        and not tensor.is_neg()
        and (tensor.numel() | int(tensor.storage_offset())) % 4 == 0
        for tensor in (first, second)
    ):
        first, second = first.view(-1).view(torch.int64), second.view(-1).view(torch.int64)
    return torch.equal(first, second)
