"""Notices any change to some modules, so that what was read from them can be used again.

A user may add a hook or an adapter, replace a module, change a dropout rate or cast the weights
between any two forwards. Reading a model anew takes thousands of calls. This takes a few, each a
loop in C over everything that the modules hold.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from halfstep.core.layouts import Layouts, is_ready

_CONTAINERS = (dict, list, set)


class Watch:
    """The state of some objects: their classes, attributes and containers, and weights' layouts.

    It looks one level into each attribute, which covers a module's hooks, children and parameters.
    The weights' values are left out, since the kernels read those at each call.

    Args:
        root: a module to watch without referring to it, so that it can hold this Watch.
        own: the attribute of ``root`` that does so.
        others: the other objects.
        methods: pairs of a class or a Python module and a name, to notice a patch.
    """

    def __init__(
        self, root: nn.Module, own: str, others: Sequence[Any], methods: Iterable[tuple[Any, str]]
    ) -> None:
        self._own, self._others, self._methods = own, others, [*methods]
        attributes = [*map(vars, others)]
        values = [value for each in (vars(root), *attributes) for value in each.values()]
        containers = [value for value in values if isinstance(value, _CONTAINERS)]
        self._empty = [each for each in containers if not each]
        # `==` is the quickest loop. It would compare the values of a replaced tensor, so what may
        # hold tensors is compared by identity.
        self._plain = [each for each in attributes if not _tensors_in(each.values())]
        self._copies = [
            {name: _by_value(value) for name, value in each.items()} for each in self._plain
        ]
        filled = [
            *(each for each in attributes if _tensors_in(each.values())),
            *filter(None, containers),
        ]
        self._views = [each.values() if isinstance(each, dict) else each for each in filled]
        self._tensors = [*dict.fromkeys(_tensors_in(itertools.chain(*self._views)))]
        # A tensor that no kernel can take as it is goes through ops that look at it in each call.
        self._ready = [*filter(is_ready, self._tensors)]
        self._unready = [*itertools.filterfalse(is_ready, self._tensors)]
        self._layouts, self._addresses = Layouts(self._ready), [*map(Tensor.data_ptr, self._ready)]
        self._exact_layouts = self._each_layout()
        self._objects = self._each_object(root)
        self._partials = [*map(_by_value, _partials_in(root))]

    def has_same_objects(self, other: "Watch") -> bool:
        """Whether neither keeps alive a module or a tensor that the other does not."""
        ours, theirs = ([*map(id, (*each._others, *each._tensors))] for each in (self, other))
        return ours == theirs

    def is_unchanged(self, root: nn.Module) -> bool:
        try:
            if self._plain != self._copies or any(self._empty):
                return False
            if self._partials != _partials_in(root):
                return False
        except (RuntimeError, ValueError):  # an attribute has become a tensor or an array
            return False
        objects = self._each_object(root)
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and not any(map(is_ready, self._unready))
            and (self._layouts.match(self._ready) or self._has_same_layouts())
            and [*map(Tensor.data_ptr, self._ready)] == self._addresses
        )

    def _has_same_layouts(self) -> bool:
        """The slow test. The quick one also fails under another autocast, so it is made anew."""
        if is_same := self._each_layout() == self._exact_layouts:
            self._layouts = Layouts(self._ready)
        return is_same

    def _each_layout(self) -> list[Any]:
        return [(each.dtype, each.shape, is_ready(each)) for each in self._ready]

    def _each_object(self, root: nn.Module) -> list[Any]:
        return [
            *[
                value
                for name, value in vars(root).items()
                if name != self._own and type(value) is not functools.partial
            ],
            *itertools.chain.from_iterable(self._views),
            *map(type, (root, *self._others, *self._tensors)),
            *itertools.starmap(getattr, self._methods),
        ]


class _SamePartial:
    """Equals any partial with the same parts. Checkpointing makes one whenever it is turned on."""

    def __init__(self, partial: "functools.partial[Any]") -> None:
        self._parts = partial.func, partial.args, dict(partial.keywords)

    def __eq__(self, other: object) -> bool:
        is_partial = isinstance(other, functools.partial)
        return is_partial and self._parts == (other.func, other.args, other.keywords)  # type: ignore[attr-defined]


def _by_value(value: Any) -> Any:
    return _SamePartial(value) if type(value) is functools.partial else value


def _partials_in(root: nn.Module) -> list[Any]:
    return [value for value in vars(root).values() if type(value) is functools.partial]


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]
