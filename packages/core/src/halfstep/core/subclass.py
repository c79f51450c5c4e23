"""Changes a module's forward by giving the module a subclass of the same name.

Hooks would leave autocast on after Ctrl-C and break ``fullgraph``, and a ``forward`` stored on the
instance would go on running the original's weights in a copy. The name stays because wrapping
policies, device maps and saved configs go by it.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

__all__ = ["add_override", "remove_overrides"]

# Gives the members that a subclass adds to its base. Pickles of whole models refer to it by name.
Override = Callable[[type[nn.Module]], dict[str, Any]]
Recipe = tuple[type[nn.Module], tuple[Override, ...]]  # the innermost override comes first

_subclasses: dict[Recipe, type[nn.Module]] = {}
_recipes: dict[type[nn.Module], Recipe] = {}


def add_override(module: nn.Module, override: Override, *, innermost: bool = False) -> None:
    """Add an override, outside the module's earlier ones or inside them. Twice does nothing."""
    original, overrides = _recipes.get(type(module), (type(module), ()))
    if override not in overrides:
        overrides = (override, *overrides) if innermost else (*overrides, override)
        module.__class__ = _subclass((original, overrides))


def remove_overrides(module: nn.Module, package: str) -> None:
    """Remove a package's overrides, unless another library has since subclassed the module."""
    if type(module) in _recipes:
        original, overrides = _recipes[type(module)]
        kept = tuple(each for each in overrides if not each.__module__.startswith(package))
        module.__class__ = _subclass((original, kept))


def _subclass(recipe: Recipe) -> type[nn.Module]:
    original, overrides = recipe
    if not overrides or recipe in _subclasses:
        return _subclasses.get(recipe, original)
    base = _subclass((original, overrides[:-1]))

    def reduce_ex(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Looking this class up by its name would find the original.
        return _new_instance, (recipe,), self.__getstate__()

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {**overrides[-1](base), "__reduce_ex__": reduce_ex}
    subclass: type[nn.Module] = type(base)(base.__name__, (base,), members)  # type: ignore[misc]
    _subclasses[recipe], _recipes[subclass] = subclass, recipe
    return subclass


def _new_instance(recipe: Recipe) -> nn.Module:
    """Pickles refer to this function by name."""
    return object.__new__(_subclass(recipe))
