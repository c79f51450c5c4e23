"""Checks and measures the lists of tensors that Apex's ops take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.amp.kernels.norms import scaled_norms
from halfstep.core.checks import check_dense, check_float
from halfstep.core.tensors import is_distributed, moved, sum_dtype

TensorLists = Sequence[Sequence[Tensor]]


def checked(flag: Tensor, tensor_lists: TensorLists, *names: str) -> TensorLists:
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


def check_per_tensor(name: str, values: Tensor, tensors: Sequence[Tensor]) -> None:
    check_float(name, values, tensors[0].device if tensors else None, (len(tensors),))


@torch.no_grad()
def whole_norms(tensors: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    """Each tensor's norm, on its own device; over all shards, if it is sharded."""
    if order == 2 and tensors and not any(map(is_distributed, tensors)):
        norms = scaled_norms(tensors).in_order().unbind()
        return [moved(norm, tensor.device) for norm, tensor in zip(norms, tensors, strict=True)]
    return [_whole_norm(tensor, order) for tensor in tensors]


def _whole_norm(tensor: Tensor, order: float) -> Tensor:
    if not tensor.numel():  # torch has no largest element to give
        return torch.zeros((), dtype=sum_dtype(tensor), device=tensor.device)
    norm = torch.linalg.vector_norm(tensor, order, dtype=sum_dtype(tensor))
    whole: Tensor = norm.full_tensor() if is_distributed(norm) else norm
    return whole
