"""Restores full precision when a checkpoint of 16-bit weights is resumed at another opt level.

The extra precision is a master or a remainder in the optimizer's state. The model's state may be
loaded before that or after.
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from halfstep.core.optimizer_state.remainder import exact_weight, is_remainder, weight_dtype_of
from halfstep.core.tensors import HALF_DTYPES, local_shard

__all__ = ["restore_precision", "restore_precision_on_load"]


@torch.no_grad()
def restore_precision(
    extras: Mapping[Tensor, Tensor], masters: Mapping[Tensor, Tensor] = {}
) -> None:
    """Where an fp32 parameter holds a rounded value, restore it from its master or remainder.

    Weights that did not come from 16 bits, and elements that were edited, do not change. The
    remainder of a 16-bit parameter goes into its master, if that is among ``masters``.
    """
    for param, saved in extras.items():
        weight = local_shard(param.detach())
        if weight.is_meta or param.shape != saved.shape:
            continue
        if param in masters:
            exact_weight(weight, local_shard(saved), out=local_shard(masters[param]))
        elif param.dtype in HALF_DTYPES:
            continue
        elif is_remainder(saved):
            if ((rounded := weight.to(weight_dtype_of(saved))) == weight).all():
                exact_weight(rounded, local_shard(saved), out=weight)
        else:
            master = local_shard(saved).to(weight)
            # A master does not record its 16-bit dtype, and a weight may fit into both.
            for dtype in [dtype for dtype in HALF_DTYPES if (weight.to(dtype) == weight).all()]:
                weight.copy_(torch.where(master.to(dtype) == weight, master, weight))


def restore_precision_on_load(
    model: nn.Module, extras: Mapping[Tensor, Tensor], masters: Mapping[Tensor, Tensor] = {}
) -> RemovableHandle:
    """Restore after each load of the model's state. Remove the handle at the next step."""
    kept = {param: saved.detach().to("cpu", copy=True) for param, saved in extras.items()}
    hook = functools.partial(_after_load, kept, masters=masters)
    return model.register_load_state_dict_post_hook(hook)  # type: ignore[no-any-return]


def _after_load(
    extras: Mapping[Tensor, Tensor],
    model: nn.Module,
    keys: object,
    masters: Mapping[Tensor, Tensor] = {},
) -> None:
    restore_precision(extras, masters)
