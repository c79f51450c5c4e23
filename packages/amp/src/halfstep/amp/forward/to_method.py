"""Asks a batch object's own ``to`` what it would cast, without letting it change the object."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.amp.forward.containers import ByIdentity, empty_twin, entries_of, filled, is_container
from halfstep.core.torch_private import run_while_tracing


def converted_by_own_to(value: Any, dtype: torch.dtype) -> Any:
    """A copy after ``to(dtype=dtype)``, or None if the class has no such method."""
    if not (hasattr(type(value), "to") and _takes_only_a_dtype(type(value))):
        return None
    scratch = _scratch_copy(value, ByIdentity())
    converted = scratch.to(dtype=dtype)
    return scratch if converted is None else converted


def is_part_of_batch(value: Any) -> bool:
    """Such a method may also reach into plain objects that hold tensors."""
    if is_container(value):
        return True
    members = () if callable(value) else getattr(value, "__dict__", {}).values()
    return any(isinstance(member, Tensor) for member in members)


@run_while_tracing
def _takes_only_a_dtype(kind: Any) -> bool:
    try:
        signature = inspect.signature(kind.to)
        signature.bind(None, dtype=None)
    except (TypeError, ValueError):
        return False
    return "dtype" in signature.parameters


def _scratch_copy(value: Any, copies: ByIdentity) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, nn.Module):
        return nn.Identity()  # a module's `to` works in place
    if not is_part_of_batch(value):
        return value
    if (twin := copies.get(value)) is not None:
        return twin
    if not isinstance(value, tuple):
        twin = empty_twin(value)
        copies.set(value, twin)
    entries = {key: _scratch_copy(item, copies) for key, item in entries_of(value).items()}
    return filled(value, entries, twin)
