"""Checks of a state that is about to be loaded. Each error names what does not fit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep.core.tensors import is_distributed

__all__ = [
    "check_fits",
    "check_keys",
    "check_list",
    "check_optimizer_layout",
    "check_version",
    "saved_number",
]


def check_keys(name: str, saved: object, keys: Iterable[str]) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"{name} must be a dict, got {type(saved).__name__}")
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(f"{name} lacks {', '.join(map(repr, missing))}")


def check_optimizer_layout(saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> None:
    """Require the nesting of a torch optimizer's ``state_dict``, with groups of these sizes."""
    check_keys("the saved optimizer", saved, ("state", "param_groups"))
    check_keys("the saved optimizer's 'state'", saved["state"], ())
    check_list("the saved optimizer's 'param_groups'", saved["param_groups"])
    for number, group in enumerate(saved["param_groups"]):
        check_keys(f"the saved parameter group {number}", group, ("params",))
        check_list(f"'params' in the saved parameter group {number}", group["params"])
    theirs = [len(group["params"]) for group in saved["param_groups"]]
    ours = [len(group["params"]) for group in groups]
    if theirs != ours:
        raise ValueError(
            f"the saved optimizer has {len(theirs)} parameter groups, of sizes {theirs}, "
            f"but these have {ours}"
        )


def check_list(name: str, saved: object) -> None:
    if not isinstance(saved, (list, tuple)):
        raise TypeError(f"{name} must be a list, got {type(saved).__name__}")


def check_version(name: str, version: object, newest: int) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{name} has the unknown version {version!r}")
    if version > newest:
        raise ValueError(
            f"{name} has version {version}, but this halfstep reads up to version {newest}; "
            "upgrade halfstep"
        )


def check_fits(name: str, saved: object, like: Tensor, shape: Sequence[int] | None = None) -> None:
    """Require a tensor with the layout and sharding of ``like``, and its shape or ``shape``."""
    shape = tuple(like.shape if shape is None else shape)
    if not isinstance(saved, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(saved).__name__}")
    if saved.shape != shape:
        raise ValueError(f"{name} has shape {tuple(saved.shape)}, but needs {shape}")
    if saved.layout != like.layout or (saved.is_meta and not like.is_meta):
        raise ValueError(f"{name} is a sparse or meta tensor, but needs to hold every value")
    if is_distributed(saved) != is_distributed(like):
        raise ValueError(
            f"{name} is {'' if is_distributed(saved) else 'not '}sharded, unlike its parameter; "
            "use torch.distributed.checkpoint to load across layouts"
        )


def saved_number(name: str, value: object) -> float:
    """Read a finite number that is not negative, which may have been saved as a tensor."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, got {value!r}")
    return value
