"""Reads, copies and updates whatever holds a batch: sequences, mappings and objects."""

import copy
import dataclasses
import types
from collections import UserList, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.core.torch_private import run_while_tracing

ITEM, ATTRIBUTE, POSITION = "item", "attribute", "position"

Key = tuple[str, Any]  # one of those three, then the key, the name or the index
Entries = dict[Key, Any]

_BUILT_IN = (dict, list, deque, types.SimpleNamespace)


class _Namespace:
    """Compiled code cannot make a SimpleNamespace."""


def is_container(value: Any) -> bool:
    """Other objects, such as transformers' caches, manage their tensors themselves."""
    if isinstance(value, (tuple, *_BUILT_IN)):
        return True
    if isinstance(value, (Tensor, nn.Module, type)):
        return False
    is_batch = dataclasses.is_dataclass(value) or hasattr(type(value), "to")
    return is_batch or isinstance(value, (Mapping, UserList))


def entries_of(value: Any) -> Entries:
    """A mapping that is no dict, such as a UserDict, keeps its items in an attribute."""
    entries: Entries = {}
    if isinstance(value, dict):
        entries = {(ITEM, key): item for key, item in value.items()}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        return {(ATTRIBUTE, name): item for name, item in zip(value._fields, value, strict=True)}
    elif isinstance(value, (list, tuple, deque)):
        entries = {(POSITION, index): item for index, item in enumerate(value)}
    if type(value) in (dict, defaultdict, list, deque) or isinstance(value, tuple):
        return entries
    for name in _slots(type(value)):
        if hasattr(value, name):
            entries[ATTRIBUTE, name] = getattr(value, name)
    for name, item in getattr(value, "__dict__", {}).items():
        entries[ATTRIBUTE, name] = item
    return entries


@run_while_tracing
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )


def empty_twin(value: Any) -> Any:
    """An object of the same class, for ``update`` to fill. It runs no constructor if it can."""
    if type(value) is types.SimpleNamespace and torch.compiler.is_compiling():
        return _Namespace()
    if type(value) in (dict, list):
        return type(value)()
    if type(value) is defaultdict:
        return defaultdict(value.default_factory)
    if type(value) is deque:
        return deque(maxlen=value.maxlen)
    return copy.copy(value) if isinstance(value, _BUILT_IN) else object.__new__(type(value))


def filled(value: Any, entries: Entries, twin: Any = None) -> Any:
    """A container like ``value`` that holds these entries: ``twin``, if one is given."""
    if isinstance(value, tuple):
        items = list(entries.values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    twin = empty_twin(value) if twin is None else twin
    update(twin, entries, [])
    return twin


def update(container: Any, changed: Entries, removed: list[Key]) -> None:
    """If any position of a sequence has changed, give them all."""
    for kind, key in removed:
        if kind == ITEM and key in container:
            del container[key]
        elif kind == ATTRIBUTE and hasattr(container, key):
            object.__delattr__(container, key)
    for (kind, key), item in changed.items():
        if kind == ITEM:
            container[key] = item
        elif kind == ATTRIBUTE:
            object.__setattr__(container, key, item)  # it may be frozen
    if any(kind == POSITION for kind, _ in (*changed, *removed)):
        items = [item for (kind, _), item in changed.items() if kind == POSITION]
        if type(container) is list or isinstance(container, deque):
            container.clear()
            container.extend(items)
        else:  # a subclass, which may be frozen too
            list.__setitem__(container, slice(None), items)


def is_same(left: Any, right: Any) -> bool:
    """``is``, which compiled code cannot tell for two numbers, tuples or deques."""
    if torch.compiler.is_compiling() and type(left) is type(right):
        if isinstance(left, (int, float)):
            return bool(left == right)
        if isinstance(left, tuple):
            return len(left) == len(right) and all(map(is_same, left, right))
        if isinstance(left, deque):
            return id(left) in {id(right): None}  # nor can it compare all ids with ==
    return left is right


class ByIdentity:
    """A dict whose keys are objects. In compiled code ``id`` would recompile for each batch."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        self._is_traced = torch.compiler.is_compiling()

    def _place(self, key: Any) -> int:
        if not self._is_traced:
            return id(key)
        for place, (known, _) in self._pairs.items():
            if is_same(known, key):
                return place
        return len(self._pairs)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._pairs.get(self._place(key), (key, default))[1]

    def set(self, key: Any, value: Any) -> None:
        self._pairs[self._place(key)] = key, value
