"""Skips a model's ``train`` and ``set_num_updates`` where they would change nothing.

Each of fairseq's steps calls the first twice and the second once. They visit every module in
Python, which takes an eighth of a fused step's host time.
"""

import functools
from itertools import repeat
from typing import Any

from torch import nn

from halfstep.core.torch_private import modules_in
from halfstep.integrations.fairseq._known_code import is_torchs, source_hash

# Of the `set_num_updates` of fairseq's models and of its encoders, which only pass the call on.
_PASSING_ON = ("79b544dfcb", "1d598bebc6")


def skipping_idle_walks(base: Any) -> dict[str, Any]:
    """The two methods, for a subclass of ``base``."""

    @functools.wraps(base.train)
    def train(model: nn.Module, mode: bool = True) -> Any:
        modules = modules_in(model)
        if all(module.training is mode for module in modules):
            methods = _methods(modules, base, "train")
            if methods == {nn.Module.train} and is_torchs(nn.Module.train):
                return model
        return base.train(model, mode)

    @functools.wraps(base.set_num_updates)
    def set_num_updates(model: nn.Module, num_updates: int) -> None:
        methods = _methods(modules_in(model), base, "set_num_updates")
        if methods is None or any(source_hash(each) not in _PASSING_ON for each in methods):
            base.set_num_updates(model, num_updates)

    return {"train": train, "set_num_updates": set_num_updates}


def _methods(modules: list[nn.Module], base: type, name: str) -> set[Any] | None:
    """Their classes' methods of this name, or None if a module may have one from elsewhere.

    ``base`` stands for the class of the first module, which is the model.
    """
    kinds = {base, *map(type, modules[1:])}
    if any(map(dict.__contains__, map(vars, modules), repeat(name))):
        return None
    if any(kind.__getattr__ is not nn.Module.__getattr__ for kind in kinds):  # type: ignore[attr-defined]
        return None
    return {getattr(kind, name, None) for kind in kinds} - {None}
