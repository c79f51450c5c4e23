"""The three ways to store a weight. The kernels' side is csrc/common/weight_storage.h.

A storage holds no tensor itself. What it adds to a parameter is in a dict, ``state``, which is
that parameter's optimizer state or a part of it, and is saved with it.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep.core.optimizer_state.remainder import (
    REMAINDER_DTYPES,
    exact_weight,
    is_remainder,
    store_remainder,
    weight_dtype_of,
)
from halfstep.core.optimizer_state.saved_state import check_fits
from halfstep.core.tensors import HALF_DTYPES, is_plain, local_shard, sum_dtype

__all__ = [
    "FP32_MASTER",
    "REMAINDER",
    "STORAGE_KEYS",
    "State",
    "check_saved_weight",
    "extra_precision",
    "refresh_master",
    "saved_weight",
    "storage_for",
    "storage_in",
]

State = dict[str, Any]

STORAGE_KEYS = ("master", "remainder")  # all that any storage may add to a state


class WeightStorage:
    """Stores only the parameter. It is also the base class of the other two."""

    def fit(self, param: Tensor, state: State, exact: Tensor | None = None) -> None:
        """Update ``state`` for the parameter's current device and dtype.

        ``exact`` is the weight before it was rounded. The storage may keep it without copying.
        """
        for key in STORAGE_KEYS:
            state.pop(key, None)

    def operands(self, param: Tensor, state: State) -> tuple[Tensor, Tensor | None]:
        """The tensor that a step updates, and the one that gets a rounded copy, or None."""
        return param, None

    def read(self, param: Tensor, state: State) -> Tensor:
        """A copy of the weight, in at least fp32, with any edit that was made to the parameter."""
        return param.detach().to(sum_dtype(param), copy=True)

    def write(self, state: State, exact: Tensor) -> None:
        """Store a new fp32 value. The caller rounds it into the parameter."""

    def load(self, param: Tensor, state: State, saved: State) -> None:
        """Copy in what ``saved_weight`` gave, from a storage of any kind."""


class Fp32Master(WeightStorage):
    """A 16-bit parameter and an fp32 master, so that updates too small for 16 bits add up."""

    def state_of(self, master: Tensor) -> State:
        """The state for a master that is kept elsewhere."""
        return {"master": master}

    def fit(self, param: Tensor, state: State, exact: Tensor | None = None) -> None:
        is_exact = exact is not None and exact.dtype not in HALF_DTYPES
        master = exact if is_exact else state.get("master")
        source = param.detach() if master is None or master.is_meta else master
        state["master"] = source.to(param.device, torch.float32)
        if (remainder := state.pop("remainder", None)) is not None and not is_exact:
            _join_into(state["master"], param, remainder)

    def operands(self, param: Tensor, state: State) -> tuple[Tensor, Tensor | None]:
        return state["master"], param

    def read(self, param: Tensor, state: State) -> Tensor:
        master: Tensor = state["master"].detach().to(param.device, copy=True)
        refresh_master(local_shard(master), local_shard(param.detach()))
        return master

    def write(self, state: State, exact: Tensor) -> None:
        state["master"].data.copy_(exact)

    def load(self, param: Tensor, state: State, saved: State) -> None:
        if "master" in saved or "remainder" not in saved:
            state["master"].detach().copy_(saved.get("master", param).detach())
            return
        _join_into(state["master"], param, saved["remainder"])
        # The weight that it belongs to may be loaded later, so the next `fit` joins them again.
        state["remainder"] = saved["remainder"].to(param.device, copy=True)


class Remainder(WeightStorage):
    """A 16-bit parameter and 8 more bits, as remainder.py describes. Edits need no check."""

    def fit(self, param: Tensor, state: State, exact: Tensor | None = None) -> None:
        master, remainder = state.pop("master", None), state.get("remainder")
        if remainder is None or remainder.is_meta or weight_dtype_of(remainder) is not param.dtype:
            dtype, layout = REMAINDER_DTYPES[param.dtype], torch.contiguous_format
            remainder = torch.zeros_like(param, dtype=dtype, memory_format=layout)
        state["remainder"] = remainder.to(param.device)
        exact = master if exact is None or exact.dtype in HALF_DTYPES else exact
        if exact is not None and not exact.is_meta:
            self.write(state, exact)

    def read(self, param: Tensor, state: State) -> Tensor:
        exact = torch.empty_like(param, dtype=torch.float32)
        _join_into(exact, param, state["remainder"])
        return exact

    def write(self, state: State, exact: Tensor) -> None:
        store_remainder(local_shard(state["remainder"]), local_shard(exact.detach()))

    def load(self, param: Tensor, state: State, saved: State) -> None:
        remainder = state["remainder"]
        if "remainder" in saved and saved["remainder"].dtype is remainder.dtype:
            remainder.copy_(saved["remainder"])
        elif "master" in saved:
            self.write(state, saved["master"])
        elif "remainder" not in saved:
            remainder.zero_()


PARAMETER_ALONE, FP32_MASTER, REMAINDER = WeightStorage(), Fp32Master(), Remainder()


def storage_for(param: Tensor, master_weights: bool, compact: bool = False) -> WeightStorage:
    """The storage that a parameter should have."""
    if master_weights and param.dtype in HALF_DTYPES:
        return REMAINDER if compact else FP32_MASTER
    return PARAMETER_ALONE


def storage_in(state: State) -> WeightStorage:
    """The storage that a state was made for."""
    if "remainder" in state:
        return REMAINDER
    return FP32_MASTER if "master" in state else PARAMETER_ALONE


def extra_precision(state: State) -> Tensor | None:
    """The master or the remainder, if a state has one."""
    return state.get("remainder", state.get("master"))


def check_saved_weight(name: str, saved: State, param: Tensor) -> None:
    for key, values in saved_weight(saved).items():
        check_fits(f"the saved {key} of {name}", values, param)
    if "remainder" in saved and not is_remainder(saved["remainder"]):
        dtype = saved["remainder"].dtype
        raise ValueError(f"the saved remainder of {name} must be int8 or uint8, got {dtype}")


def saved_weight(state: State) -> State:
    """The storage's part of a state."""
    return {key: state[key] for key in STORAGE_KEYS if key in state}


def refresh_master(master: Tensor, param: Tensor, rounded: Tensor | None = None) -> None:
    """Copy edited weights into the master: those that differ from the rounded master.

    Values are compared because an edit through ``.data`` leaves no other trace.
    """
    if rounded is None:
        rounded = master.to(param.dtype)
    if not (param.is_cpu and is_plain(param) and _same_bits(rounded, param)):
        master.copy_(torch.where(rounded == param, master, param))


def _join_into(master: Tensor, param: Tensor, remainder: Tensor) -> None:
    weight, remainder = local_shard(param.detach()), local_shard(remainder)
    exact_weight(weight, remainder, out=local_shard(master.detach()))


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
