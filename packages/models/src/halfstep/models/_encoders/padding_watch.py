"""Whether padding may be skipped in outputs that go to the user, whose loss might read it."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.core.subclass import original_class
from halfstep.core.torch_private import is_transforming, uncompiled
from halfstep.models._encoders.packing import Selection
from halfstep.models._families import ENCODERS
from halfstep.models._known_code import qualified_name

_ENCODERS = {family.qualified(family.model) for family in ENCODERS}
_HEADS = {family.qualified(name) for family in ENCODERS for name in family.heads}
_WRAPPERS = ("peft.", "torch.nn.parallel.")  # which return the outputs of the model in them

# An encoder keeps a dict under this name, which DataParallel's replicas share.
_STATE = "_halfstep_padding"
_CHECKED_PASSES = 4


def decide_on_padding(model: nn.Module, keep_padding: bool) -> None:
    """Trust the caller of a model that we know. Any other module may pool the padding."""
    if keep_padding:
        for module in model.modules():
            if qualified_name(original_class(module)) in _ENCODERS:
                vars(module)[_STATE] = {"skips": False, "checks_left": 0}
    for encoder in _outermost_encoders(model):
        vars(encoder).setdefault(_STATE, {"skips": True, "checks_left": _CHECKED_PASSES})


def _outermost_encoders(model: nn.Module) -> Iterator[nn.Module]:
    model = uncompiled(model)
    name = qualified_name(original_class(model))
    if name in _ENCODERS:
        yield model
    elif name in _HEADS or name.startswith(_WRAPPERS):
        for child in model.children():
            yield from _outermost_encoders(child)


def may_skip_padding(encoder: nn.Module) -> bool:
    return bool(vars(encoder).get(_STATE, {}).get("skips"))


class PaddingWatch:
    """Looks for a gradient at the rows that one forward skipped. Looking waits for the device."""

    def __init__(self, encoder: nn.Module | None) -> None:
        """With no encoder, it looks at nothing."""
        self._state: dict[str, Any] = vars(encoder).get(_STATE, {}) if encoder else {}
        self._is_on, self._is_counted = bool(self._state.get("checks_left")), False

    def look_at(self, output: Tensor, computed: Selection) -> None:
        """``output`` has a row or a value for each place of the batch."""
        if self._is_on and output.requires_grad and computed.inverse is not None:
            output.register_hook(functools.partial(self._check, computed.inverse))

    def _check(self, sources: Tensor, grad: Tensor | None) -> None:
        state = self._state
        if grad is None or not state["skips"] or torch.compiler.is_compiling() or is_transforming():
            return
        if not self._is_counted:
            self._is_counted, state["checks_left"] = True, max(state["checks_left"] - 1, 0)
        # NaN, which an overflow times a mask's zero gives, is not above zero.
        largest = grad.reshape(len(sources), -1).abs().amax(1)
        if ((largest > 0) & (sources < 0)).any():
            state.update(skips=False, checks_left=0)
            warnings.warn(
                "the loss reads this model's outputs at padding, which halfstep.models.fuse had "
                "skipped, so this one batch saw other values there. From now on padding is "
                "computed too; fuse(model, keep_padding=True) does that from the start",
                stacklevel=1,
            )
