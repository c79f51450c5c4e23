"""Casts the floating-point tensors among a forward's arguments, however they are nested.

The caller's objects are not changed by the cast: a container that needs one is copied, and what
forward writes into the copy is then written into the original.
"""

import dataclasses
import math
from collections import UserDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.amp.forward.containers import (
    ATTRIBUTE,
    ITEM,
    POSITION,
    ByIdentity,
    Entries,
    Key,
    empty_twin,
    entries_of,
    filled,
    is_container,
    is_same,
    update,
)
from halfstep.amp.forward.to_method import converted_by_own_to, is_part_of_batch
from halfstep.core.torch_private import run_while_tracing, version_of

LABELS = "labels"  # regression targets keep their precision

Path = tuple[Key, ...]  # an argument, then the way into it

_SCALARS = (type(None), bool, int, float, str)
_TRACES_ATTRIBUTES = torch.__version__ >= "2.13"


def cast_nested(value: Any, dtype: torch.dtype) -> Any:
    """For values that nobody will write into. A container that needs no cast is returned itself."""
    return Cast(dtype).of(value)


def may_need_cast(values: Sequence[Any], dtype: torch.dtype) -> bool:
    """A quick way out for token ids and flags."""
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype != dtype and value.dtype.is_floating_point:
                return True
        elif type(value) not in _SCALARS and _may_hold_floats(value, dtype):
            return True
    return False


def _may_hold_floats(value: Any, dtype: torch.dtype) -> bool:
    """Older compilers cannot trace a cast of most containers, so spare them one of token ids."""
    if _TRACES_ATTRIBUTES or not torch.compiler.is_compiling():
        return True
    if isinstance(value, (dict, UserDict)):
        return may_need_cast([item for _, item in value.items()], dtype)
    if dataclasses.is_dataclass(value):
        return may_need_cast([getattr(value, f.name) for f in dataclasses.fields(value)], dtype)
    return not isinstance(value, (list, tuple)) or may_need_cast(value, dtype)


class Cast:
    """The cast of one call's arguments."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.tensors: list[tuple[Path, Tensor, Tensor]] = []  # the caller's, and its cast
        self._copies: list[tuple[Any, Any, Entries]] = []  # the caller's, its copy, and what it got
        self._results = ByIdentity()

    def of_arguments(
        self, names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """``names`` are those of the leading positional parameters."""
        names = [*names, *(f"args[{index}]" for index in range(len(args) - len(names)))]
        return (
            tuple(self._entry((ATTRIBUTE, names[i]), value, ()) for i, value in enumerate(args)),
            {name: self._entry((ATTRIBUTE, name), value, ()) for name, value in kwargs.items()},
        )

    def of(self, value: Any, path: Path = (), guide: Any = None) -> Any:
        """``guide`` is what the own ``to`` of a batch around this value has made of it."""
        if isinstance(value, Tensor):
            is_spared = isinstance(guide, Tensor) and guide.dtype == value.dtype
            return value if is_spared else self._tensor(value, path)
        if guide is None:
            is_walked = type(value) not in _SCALARS and is_container(value)
            is_walked = is_walked and _may_hold_floats(value, self.dtype)
            return self._container(value, path, None) if is_walked else value
        if is_part_of_batch(value):
            return self._container(value, path, guide)
        return value if isinstance(value, nn.Module) else guide  # such as a field for the dtype

    def _entry(self, key: Key, value: Any, path: Path, guide: Any = None) -> Any:
        return value if key[1] == LABELS else self.of(value, (*path, key), guide)

    def _tensor(self, tensor: Tensor, path: Path) -> Tensor:
        if tensor.dtype == self.dtype or not tensor.dtype.is_floating_point:
            return tensor
        cast: Tensor | None = self._results.get(tensor)
        if cast is None:
            cast = _cast_with_version(tensor, self.dtype)
            self._results.set(tensor, cast)
            self.tensors.append((path, tensor, cast))
        return cast

    def _container(self, value: Any, path: Path, guide: Any) -> Any:
        known = self._results.get(value)
        if known is _UNDER_WAY:  # it holds itself, so its copy is needed before it can be filled
            known = empty_twin(value)
            self._results.set(value, known)
        if known is not None:
            return known
        if not isinstance(value, tuple):  # a cycle always passes through something else too
            self._results.set(value, _UNDER_WAY)
        guide = converted_by_own_to(value, self.dtype) if guide is None else guide
        before, guides = entries_of(value), {} if guide is None else entries_of(guide)
        after = {key: self._entry(key, item, path, guides.get(key)) for key, item in before.items()}
        twin = self._results.get(value)
        twin = None if twin is _UNDER_WAY else twin
        if twin is None and all(map(is_same, before.values(), after.values())):
            twin = value
        elif twin is None or not isinstance(value, tuple):  # a cycle may have made the tuple
            twin = filled(value, after, twin)
            self._copies.append((value, twin, after))
        self._results.set(value, twin)
        return twin

    def write_back(self) -> None:
        """Give the caller's objects what forward has written into their casts, and no more."""
        for path, tensor, cast in self.tensors:
            # An activation that a leading in-place ReLU gets may be needed for backward.
            if (len(path) == 1 and tensor.requires_grad) or _is_expanded(tensor):
                continue
            if torch.compiler.is_compiling():
                _keep_whole_in_graph()
            _copy_edits(tensor, cast)
        for original, twin, given in self._copies:
            now = entries_of(twin)
            if list(now) != list(given) or not all(map(is_same, now.values(), given.values())):
                self._write_entries(original, given, now)

    def _write_entries(self, original: Any, given: Entries, now: Entries) -> None:
        originals = ByIdentity()  # for entries that forward has only moved
        for _, tensor, cast in self.tensors:
            originals.set(cast, tensor)
        for container, twin, _ in self._copies:
            originals.set(twin, container)
        changed = {
            key: item if type(item) in _SCALARS else originals.get(item, item)
            for key, item in now.items()
            if key[0] == POSITION or key not in given or not is_same(item, given[key])
        }
        update(original, changed, [key for key in given if key not in now])
        order = [key for kind, key in now if kind == ITEM]
        if order and order != list(original):  # a cache may keep its keys by last use
            for key in order:
                original[key] = original.pop(key)


class _UnderWay:
    """Stands for a container whose entries are being cast."""


_UNDER_WAY = _UnderWay()


def _cast_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask of -1e9 must not become -inf, or a row that is masked throughout is NaN.

    Large positive values are data. They become inf, so that the step is skipped.
    """
    lowest, cast = torch.finfo(dtype).min, tensor.to(dtype)
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if is_dense and torch.finfo(tensor.dtype).min < lowest:
        return torch.where((tensor <= lowest) & (tensor != -math.inf), lowest, cast)
    return cast


def _cast_with_version(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that is made under inference_mode would not count its edits."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return _cast_tensor(tensor, dtype)
    with torch.inference_mode(False), torch.no_grad():
        return _cast_tensor(tensor, dtype)


def _is_expanded(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride()


def _was_edited(original: Tensor, cast: Tensor) -> bool:
    if not cast.is_inference():
        return version_of(cast) > 0
    # Compiled code has made it, under inference_mode.
    return not (torch.compiler.is_compiling() or cast.equal(_cast_tensor(original, cast.dtype)))


def _copy_edits(original: Tensor, cast: Tensor) -> None:
    """Copy back what forward changed in place. Other elements keep their precision."""
    if not _was_edited(original, cast):
        return
    if cast.layout != torch.strided or cast.shape != original.shape:
        original.data = cast.detach().to(original.dtype)
        return
    values = original.detach()
    merged = torch.where(cast == _cast_tensor(values, cast.dtype), values, cast.detach())
    if cast.requires_grad and not (original.requires_grad and original.is_leaf):
        original.copy_(cast)  # for its gradient
    values.copy_(merged)


@run_while_tracing
def _keep_whole_in_graph() -> None:
    """Dynamo cannot branch on a version. The compiler's next stage can, and leaves no trace."""
    torch.compiler.allow_in_graph(_copy_edits)
