"""For a weight that was saved in 16 bits with a master, and is resumed in fp32 without one."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from halfstep.core.tensors import HALF_DTYPES, local_shard

__all__ = ["restore_digits", "restore_digits_on_load"]


@torch.no_grad()
def restore_digits(masters: Mapping[Tensor, Tensor]) -> None:
    """Give each parameter that holds its rounded master the digits that rounding took.

    A weight that did not come from 16 bits stays, and so does an element that was edited.
    """
    for param, saved in masters.items():
        weight = local_shard(param.detach())
        if weight.is_meta or param.dtype in HALF_DTYPES or param.shape != saved.shape:
            continue
        master = local_shard(saved).to(weight)
        # A checkpoint does not record its 16-bit dtype, and a weight may fit into both.
        for dtype in [dtype for dtype in HALF_DTYPES if (weight.to(dtype) == weight).all()]:
            weight.copy_(torch.where(master.to(dtype) == weight, master, weight))


def restore_digits_on_load(model: nn.Module, masters: Mapping[Tensor, Tensor]) -> RemovableHandle:
    """Do so whenever the model's state is loaded. Remove the handle at the next step."""
    kept = {param: master.detach().to("cpu", copy=True) for param, master in masters.items()}
    hook = functools.partial(_after_load, kept)
    return model.register_load_state_dict_post_hook(hook)  # type: ignore[no-any-return]


def _after_load(masters: Mapping[Tensor, Tensor], model: nn.Module, keys: object) -> None:
    restore_digits(masters)
