"""Mixed precision for a loop that belongs to a trainer. halfstep.integrations is built on it.

A trainer casts the model before there is an optimizer, may have several, and saves the model and
each optimizer by itself. Those files are kept as they would be in fp32, so any trainer reads them.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from halfstep.amp.forward.error_hints import add_hint
from halfstep.amp.forward.policy import Policy, device_types_of
from halfstep.amp.forward.wrap import Precision, autocast_off, computing_in, drop_redundant_forward
from halfstep.amp.interop.wrappers import stop_watching_for_wrappers, watch_for_wrappers
from halfstep.amp.scaler import LossScaler, make_scaler
from halfstep.amp.step.loss_scale import multiplied
from halfstep.amp.step.stepper import Options, Stepper
from halfstep.amp.weights.cast_model import CastModel
from halfstep.amp.weights.gradient_map import by_id, existing_gradients
from halfstep.amp.weights.masters import SwappedMasters, params_of, weights_of
from halfstep.amp.weights.wide_gradients import set_gradient
from halfstep.core.optimizer_state.optimizer_kind import check_same_kind
from halfstep.core.optimizer_state.saved_state import (
    check_keys,
    check_optimizer_layout,
    saved_number,
)
from halfstep.core.optimizer_state.weight_storage import STORAGE_KEYS
from halfstep.core.tensors import HALF_DTYPES
from halfstep.core.torch_private import uncompiled

__all__ = [
    "HostedRun", "Settings", "add_hint", "autocast_off", "drop_redundant_forward",
    "widen_to_resume",
]  # fmt: skip


class Settings:
    """MixedPrecision's arguments, checked before there is a model, and what outlasts one run."""

    def __init__(
        self,
        opt_level: str,
        dtype: torch.dtype,
        loss_scale: str | float | LossScaler,
        cast_inputs: bool,
        keep_fp32: str | Iterable[str],
        exact_frozen: bool,
    ) -> None:
        self.opt_level, self.exact_frozen = opt_level, exact_frozen
        self.policy = Policy.of_level(opt_level, dtype, cast_inputs, keep_fp32)
        self._policy_of = functools.partial(
            Policy.of_level, dtype=dtype, cast_inputs=cast_inputs, keep_fp32=self.policy.keep_fp32
        )
        self.scaler = make_scaler(loss_scale, self.policy.dtype == torch.float16)
        self.is_users_scale = isinstance(loss_scale, LossScaler)
        self._skipped: Tensor | int = 0

    def change_level(self, opt_level: str) -> None:
        """Between runs, from one 16-bit level to another. The loss scale carries over."""
        self.opt_level, self.policy = opt_level, self._policy_of(opt_level)

    def count(self, skipped: Tensor) -> None:
        self._skipped = skipped + self._skipped  # on the device, so that nothing waits

    def skipped_steps(self) -> int:
        return int(self._skipped)

    def state_dict(self) -> dict[str, Any]:
        return {**self.scaler.state_dict(), "skipped_steps": self.skipped_steps()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It may be a GradScaler's."""
        loaded = self.scaler._state.read(state)
        self._skipped = int(saved_number("the saved skipped_steps", state.get("skipped_steps", 0)))
        self.scaler._state.resume(loaded, self.is_users_scale)


def widen_to_resume(model: nn.Module) -> dict[Tensor, torch.dtype]:
    """16-bit weights would round the fp32 ones that they are to load. Returns their dtypes."""
    narrow = [p for p in model.parameters() if p.requires_grad and p.dtype in HALF_DTYPES]
    given: dict[Tensor, torch.dtype] = {param: param.dtype for param in narrow}
    for param in narrow:
        param.data = param.data.float()
    return given


class HostedRun:
    """Casts a model, until ``release``.

    With no ``optimizer`` yet, the fp32 values of rounded weights stay in CPU memory until ``use``.
    ``hint`` tells, in errors, how to backpropagate and step through the trainer.
    """

    def __init__(
        self, model: nn.Module, settings: Settings, hint: str, optimizer: Optimizer | None = None
    ) -> None:
        self.settings, self._model, self._hint = settings, uncompiled(model), hint
        self._cast = CastModel.of(self._model)
        self._steppers: dict[Optimizer, Stepper] = {}
        self._hooks: dict[Optimizer, list[RemovableHandle]] = {}
        if optimizer is not None:
            self._cast = self._attach(optimizer, is_cast=False).cast
        else:  # which weights will be frozen is not known yet
            self._cast.apply(settings.policy, exact_frozen=True, optimizer=None)
            watch_for_wrappers(self._model)

    def note_given(self, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        """Takes what ``widen_to_resume`` returned."""
        self._cast.given |= dtypes

    def came_in_16_bits(self) -> bool:
        return any(p.requires_grad and was in HALF_DTYPES for p, was in self._cast.given.items())

    def use(self, optimizers: list[Optimizer]) -> None:
        """Step these from now on, and no others."""
        if list(self._steppers) == optimizers:
            return
        held = [set(weights_of(each)) for each in optimizers]
        if sum(map(len, held)) > len(set().union(*held)):
            raise ValueError("two optimizers share a parameter; give each parameter to only one")
        self._cast.exact.keeps_frozen = True  # the new optimizers find the old ones' values there
        for optimizer in self._steppers.keys() - set(optimizers):
            self._cast.remove(stepper := self._detach(optimizer))
            stepper.let_go()
        self._steppers = {
            each: self._steppers.get(each) or self._attach(each, is_cast=True)
            for each in optimizers
        }
        self._cast.exact.keeps_frozen = self.settings.exact_frozen
        self._cast.exact.keep({})  # which drops those of frozen weights, if they are not wanted

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """For code that calls the model's parts, or computes a loss, outside its forward."""
        dtype = self.settings.policy.dtype
        precision = Precision(dtype, autocast=None if dtype is None else True)
        return computing_in(precision, device_types_of(self._model) or ("cpu",))

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        """Gives the scaled loss. Call its backward inside."""
        if not self._steppers:
            yield loss
            return
        with next(iter(self._steppers.values())).backward_pass(loss) as scale:
            yield multiplied(loss, scale)

    def unscale(self, optimizer: Optimizer) -> list[Tensor]:
        """Give the optimizer's 16-bit parameters fp32 gradients. Returns all its parameters."""
        self._steppers[optimizer].unscale()
        return self._steppers[optimizer].masters.params()

    def can_clip_in_step(self, optimizer: Optimizer, params: Iterable[Tensor]) -> bool:
        """Whether ``grad_norm``, and then ``step`` with a ``max_norm``, clip just these."""
        masters = self._steppers[optimizer].masters
        given, stepped = existing_gradients(params), existing_gradients(masters.params())
        return masters.is_fused and set(map(id, given)) == set(map(id, stepped))

    def grad_norm(self, optimizer: Optimizer) -> Tensor:
        """The true norm, from the pass that the step needs anyway. No gradient may change after."""
        return self._steppers[optimizer].measure().norm

    def step(
        self, optimizer: Optimizer, max_norm: float | None, keep_grads: bool = False, **kwargs: Any
    ) -> Tensor:
        """Returns whether it was skipped. ``keep_grads`` leaves the gradients, masters' too."""
        stepper = self._steppers[optimizer]
        holders = stepper.masters.params() + params_of(optimizer) if keep_grads else []
        kept = existing_gradients(by_id(holders).values())
        with autocast_off():  # it may be inside `computing`, and some optimizers multiply matrices
            result = stepper.step(max_norm, **kwargs)
        self.settings.count(result.skipped)
        with torch.DisableTorchFunctionSubclass():  # a scaled gradient stays so
            for param, grad in kept.items():
                if grad.dtype is param.dtype:
                    param.grad = grad
                else:
                    set_gradient(param, grad)
        stepper.gradients.has_pass = bool(kept)  # they may be stepped again with no new pass
        return result.skipped

    def fp32_model(self, for_saving: bool = False) -> contextlib.AbstractContextManager[None]:
        return self._cast.in_fp32("save" if for_saving else "edit")

    def release(self) -> None:
        """Leave the model in fp32; or as it came, if that was in 16 bits and mostly frozen."""
        if not self._cast.is_released:
            self._cast.release(spares_base=True)
        for optimizer in list(self._steppers):
            self._detach(optimizer)
        stop_watching_for_wrappers(self._model)

    def _attach(self, optimizer: Optimizer, is_cast: bool) -> Stepper:
        settings = self.settings
        choices = settings.opt_level != "O3", settings.exact_frozen, settings.is_users_scale
        options = Options(settings.policy, *choices, trainer_hint=self._hint)
        stepper = Stepper(self._model, optimizer, settings.scaler._loss_scale, options, is_cast)
        self._steppers[optimizer] = stepper
        self._hooks[optimizer] = [
            optimizer.register_state_dict_post_hook(_without_masters),
            optimizer.register_load_state_dict_pre_hook(functools.partial(_with_masters, stepper)),
        ]
        return stepper

    def _detach(self, optimizer: Optimizer) -> Stepper:
        for hook in self._hooks.pop(optimizer):
            hook.remove()
        return self._steppers.pop(optimizer)


def _with_masters(stepper: Stepper, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The masters have come with the model's weights, and must outlast this load."""
    check_keys("the saved optimizer", saved, ())
    check_optimizer_layout(saved, optimizer.param_groups)
    check_same_kind(saved, optimizer)
    masters, states = stepper.masters, dict(saved["state"])
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    params = dict(zip(keys, masters.params(), strict=True))
    if isinstance(masters, SwappedMasters):  # torch would round the state of a frozen weight
        masters.adopt(frozen=[param for key, param in params.items() if states.get(key)])
        return saved
    for key, param in params.items():
        kept = masters.weight_state(param)
        states[key] = states.get(key, {}) | {k: kept[k] for k in STORAGE_KEYS if k in kept}
    return {**saved, "state": states}


def _without_masters(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The model is saved in fp32, so they would be in the checkpoint twice."""
    states = {
        key: {name: value for name, value in state.items() if name not in STORAGE_KEYS}
        for key, state in saved["state"].items()
    }
    return {**saved, "state": states}
