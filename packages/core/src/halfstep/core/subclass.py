"""Changes a module's forward by giving the module a subclass of the same name.

Hooks would leave autocast on after Ctrl-C and break ``fullgraph``, and a ``forward`` stored on the
instance would go on running the original's weights in a copy. The name stays because wrapping
policies, device maps and saved configs go by it.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

__all__ = [
    "Override", "add_override", "forward_overrides", "original_class", "remove_overrides",
    "replace_original_class",
]  # fmt: skip

# Returns the members that a subclass adds to its base. Pickles of whole models refer to it by name.
Override = Callable[[type[nn.Module]], dict[str, Any]]
Recipe = tuple[type[nn.Module], tuple[Override, ...]]  # the innermost override comes first

_subclasses: dict[Recipe, type[nn.Module]] = {}
_recipes: dict[type[nn.Module], Recipe] = {}


def add_override(module: nn.Module, override: Override, *, innermost: bool = False) -> None:
    """Add an override, outside the module's earlier ones or inside them. Idempotent."""
    original, overrides = _recipe_of(module)
    if override not in overrides:
        overrides = (override, *overrides) if innermost else (*overrides, override)
        _set_recipe(module, (original, overrides))


def remove_overrides(module: nn.Module, package: str) -> None:
    """Remove a package's overrides, unless another library has since subclassed the module."""
    original, overrides = _recipe_of(module)
    kept = tuple(each for each in overrides if not each.__module__.startswith(package))
    if kept != overrides:
        _set_recipe(module, (original, kept))


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module would have with no overrides and no parametrizations."""
    return _recipe_of(module)[0]


def forward_overrides(module: nn.Module) -> list[Override]:
    """Those of the module's overrides that change its forward."""
    subclasses = (kind for kind in type(module).__mro__ if kind in _recipes)
    return [_recipes[kind][1][-1] for kind in subclasses if "forward" in vars(kind)]


def replace_original_class(module: nn.Module, replacement: type[nn.Module]) -> None:
    """Change the module's class, and keep its overrides and parametrizations."""
    _set_recipe(module, (replacement, _recipe_of(module)[1]))


def _recipe_of(module: nn.Module) -> Recipe:
    kind = type(module).__bases__[0] if _has_parametrized_class(module) else type(module)
    return _recipes.get(kind, (kind, ()))


def _set_recipe(module: nn.Module, recipe: Recipe) -> None:
    kind = _subclass(recipe)
    if _has_parametrized_class(module):
        # torch's class must stay on top: it edits that one, and later restores its first base.
        # Copies of the module share it, so it is made anew rather than given another base.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind


def _has_parametrized_class(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == f"Parametrized{kind.__bases__[0].__name__}" and is_parametrized(module)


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
