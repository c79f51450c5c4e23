"""Casts the floating-point tensors among a forward's arguments, however they are nested."""

import copy
import dataclasses
from collections import UserDict
from typing import Any

import torch
from torch import Tensor

LABELS = "labels"  # regression targets keep their digits


def cast_nested(value: Any, dtype: torch.dtype) -> Any:
    """A container in which nothing needs a cast is returned itself: forward may add to it."""
    if isinstance(value, Tensor):
        return _cast_tensor(value, dtype)
    if isinstance(value, (list, tuple)):
        changes = _changes(dict(enumerate(value)), dtype)
        if not changes:
            return value
        items = [changes.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, (dict, UserDict)):
        changes = _changes(value, dtype)
        if changes:
            value = dict(value) if type(value) is dict else copy.copy(value)
            for key, item in changes.items():
                value[key] = item
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        changes = _changes(
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, dtype
        )
        if changes:
            value = copy.copy(value)
            for key, item in changes.items():
                object.__setattr__(value, key, item)  # it may be frozen
    return value


def _changes(items: Any, dtype: torch.dtype) -> dict[Any, Any]:
    changes = {}
    for key, item in items.items():
        if key != LABELS:
            cast = cast_nested(item, dtype)
            if cast is not item:
                changes[key] = cast
    return changes


def _cast_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    largest = torch.finfo(dtype).max
    if tensor.layout == torch.strided and torch.finfo(tensor.dtype).max > largest:
        # A mask of -1e9 must not become -inf, or a row that is masked throughout is NaN.
        tensor = torch.where(tensor.isinf(), tensor, tensor.clamp(-largest, largest))
    return tensor.to(dtype)
