"""The ways to keep a weight. The kernels' side is csrc/common/weight_storage.h.

A storage holds no tensor itself. What it adds to a parameter is in a dict, ``state``, which is
that parameter's optimizer state or a part of it, and is saved with it.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep.core.tensors import HALF_DTYPES, is_plain, local_shard, sum_dtype

__all__ = [
    "FP32_MASTER",
    "STORAGE_KEYS",
    "State",
    "refresh_master",
    "saved_weight",
    "storage_for",
    "storage_in",
]

State = dict[str, Any]

STORAGE_KEYS = ("master",)  # all that any storage may add to a state


class WeightStorage:
    """The parameter alone."""

    def fit(self, param: Tensor, state: State, exact: Tensor | None = None) -> None:
        """Make ``state`` suit the parameter as it is now, which may have been moved or cast.

        ``exact`` is the weight before it was rounded. The storage may keep that very tensor.
        """
        for key in STORAGE_KEYS:
            state.pop(key, None)

    def operands(self, param: Tensor, state: State) -> tuple[Tensor, Tensor | None]:
        """The tensor that a step updates, and any other that receives it, rounded."""
        return param, None

    def read(self, param: Tensor, state: State) -> Tensor:
        """A copy of the weight, in at least fp32, with any edit that was made to the parameter."""
        return param.detach().to(sum_dtype(param), copy=True)

    def load(self, param: Tensor, state: State, saved: State) -> None:
        """Copy in what ``saved_weight`` gave, from a storage of any kind."""


class Fp32Master(WeightStorage):
    """A 16-bit parameter and an fp32 master, so that updates too small for 16 bits add up."""

    def state_of(self, master: Tensor) -> State:
        """The state for a master that is kept elsewhere."""
        return {"master": master}

    def fit(self, param: Tensor, state: State, exact: Tensor | None = None) -> None:
        master = state.get("master") if exact is None or exact.dtype in HALF_DTYPES else exact
        source = param.detach() if master is None or master.is_meta else master
        state["master"] = source.to(param.device, torch.float32)

    def operands(self, param: Tensor, state: State) -> tuple[Tensor, Tensor | None]:
        return state["master"], param

    def read(self, param: Tensor, state: State) -> Tensor:
        master: Tensor = state["master"].detach().to(param.device, copy=True)
        refresh_master(local_shard(master), local_shard(param.detach()))
        return master

    def load(self, param: Tensor, state: State, saved: State) -> None:
        state["master"].detach().copy_(saved.get("master", param).detach())


PARAMETER_ALONE, FP32_MASTER = WeightStorage(), Fp32Master()


def storage_for(param: Tensor, master_weights: bool) -> WeightStorage:
    """The storage that a parameter should have."""
    return FP32_MASTER if master_weights and param.dtype in HALF_DTYPES else PARAMETER_ALONE


def storage_in(state: State) -> WeightStorage:
    """The storage that a state was made for."""
    return FP32_MASTER if "master" in state else PARAMETER_ALONE


def saved_weight(state: State) -> State:
    """The storage's part of a state."""
    return {key: state[key] for key in STORAGE_KEYS if key in state}


def refresh_master(master: Tensor, param: Tensor, rounded: Tensor | None = None) -> None:
    """Where a weight no longer equals its rounded master, it was edited: put it in the master.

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
