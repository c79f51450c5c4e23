"""Brings masters of any layout up to date: sorts them into lists and runs a backend."""

from collections.abc import Mapping

import torch
from torch import Tensor

from halfstep.amp._backends import BACKENDS
from halfstep.amp.tensor_norms import fits, is_ready
from halfstep.core.tensors import HALF_DTYPES, local_shard
from halfstep.core.weight_storage import refresh_master


@torch.no_grad()
def refresh(masters: Mapping[Tensor, Tensor]) -> None:
    """Take each weight that was loaded or edited into its master. The keys are the parameters."""
    kinds: dict[tuple[torch.device, torch.dtype], dict[Tensor, Tensor]] = {}
    for param, master in masters.items():
        is_usual = param.dtype in HALF_DTYPES and master.dtype is torch.float32
        if is_usual and is_ready(param) and fits(master, param):
            kinds.setdefault((param.device, param.dtype), {})[param] = master
        else:
            refresh_master(local_shard(master), local_shard(param))
    for (_, dtype), alike in kinds.items():
        lists = list(alike.values()), list(alike)
        backend = BACKENDS.choose(lists[1][0], use=("refresh", dtype, torch.float32))
        BACKENDS.run(backend, lambda module: module.refresh(*lists))  # noqa: B023
