"""Mixed precision for a loop that belongs to a trainer. halfstep.integrations is built on it.

A trainer casts the model before there is an optimizer, may have several, and saves the model and
each optimizer by itself. Those files are kept as they would be in fp32, so any trainer reads them.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.amp.forward.error_hints import add_cure
from halfstep.amp.forward.policy import Policy, device_types_of
from halfstep.amp.forward.wrap import Precision, autocast_off, computing_in, drop_redundant_forward
from halfstep.amp.mixed_precision import MixedPrecision
from halfstep.amp.scaler import LossScaler, make_scaler, multiplied
from halfstep.amp.step.engine import GradientCheck
from halfstep.amp.step.gradients import existing_gradients
from halfstep.amp.step.guard import StepGuard
from halfstep.amp.weights.cast_model import CastModel
from halfstep.amp.weights.masters import ByParam, SwappedMasters, params_of, weights_of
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

__all__ = ["HostedRun", "Settings", "add_cure", "drop_redundant_forward", "widen_to_resume"]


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
        self._has_own_limits = isinstance(loss_scale, LossScaler)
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
        self.scaler._state.resume(loaded, self._has_own_limits)


def widen_to_resume(model: nn.Module) -> dict[Tensor, torch.dtype]:
    """16-bit weights would round the fp32 ones that they are to load. Returns their dtypes."""
    narrow = [p for p in model.parameters() if p.requires_grad and p.dtype in HALF_DTYPES]
    given: dict[Tensor, torch.dtype] = {param: param.dtype for param in narrow}
    for param in narrow:
        param.data = param.data.float()
    return given


class HostedRun:
    """Casts a model, until ``release``.

    The exact weights wait on the host for ``use``, unless their optimizer is given here.
    """

    def __init__(
        self, model: nn.Module, settings: Settings, cure: str, optimizer: Optimizer | None = None
    ) -> None:
        """``cure`` says how to backpropagate and step through the trainer, for errors."""
        self.settings, self._model, self._cure = settings, uncompiled(model), cure
        self._cast = CastModel.of(self._model)
        self._wrappers: dict[Optimizer, _Hosted] = {}
        if optimizer is not None:
            self._wrappers[optimizer] = _Hosted(self._model, settings, cure, optimizer, False)
            self._cast = self._wrappers[optimizer]._cast
        else:  # which weights will be frozen is not known yet
            self._cast.apply(settings.policy, exact_frozen=True, optimizer=None)

    def note_given(self, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        """Takes what ``widen_to_resume`` returned."""
        self._cast.given |= dtypes

    def came_in_16_bits(self) -> bool:
        return any(p.requires_grad and was in HALF_DTYPES for p, was in self._cast.given.items())

    def use(self, optimizers: list[Optimizer]) -> None:
        """Step these from now on, and no others."""
        if list(self._wrappers) == optimizers:
            return
        held = [set(weights_of(each)) for each in optimizers]
        if sum(map(len, held)) > len(set().union(*held)):
            raise ValueError("two optimizers share a parameter; give each parameter to only one")
        for optimizer in self._wrappers.keys() - set(optimizers):
            self._wrappers.pop(optimizer).retire()
        attach = functools.partial(_Hosted, self._model, self.settings, self._cure, is_cast=True)
        self._wrappers = {each: self._wrappers.get(each) or attach(each) for each in optimizers}
        self._cast.exact.keeps_frozen = self.settings.exact_frozen
        self._cast.exact.keep({})  # which drops the frozen digits, if they are not wanted

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """For code that calls the model's parts, or computes a loss, outside its forward."""
        dtype = self.settings.policy.dtype
        precision = Precision(dtype, autocast=None if dtype is None else True)
        return computing_in(precision, device_types_of(self._model) or ("cpu",))

    def backward(self, loss: Tensor) -> contextlib.AbstractContextManager[Tensor]:
        """Gives the scaled loss. Call its backward inside."""
        if not self._wrappers:
            return contextlib.nullcontext(loss)
        return next(iter(self._wrappers.values())).scaled(loss)

    def unscale(self, optimizer: Optimizer) -> list[Tensor]:
        """Give the optimizer's 16-bit parameters fp32 gradients. Returns all its parameters."""
        self._wrappers[optimizer].unscale_()
        return self._wrappers[optimizer]._masters.params()

    def can_clip_in_step(self, optimizer: Optimizer, params: Iterable[Tensor]) -> bool:
        """Whether ``grad_norm``, and then ``step`` with a ``max_norm``, clip just these."""
        wrapper = self._wrappers[optimizer]
        if not wrapper._masters.is_fused:
            return False
        stepped = existing_gradients(wrapper._masters.params())
        return existing_gradients(params).keys() == stepped.keys()

    def grad_norm(self, optimizer: Optimizer) -> Tensor:
        """The true norm, from the pass that the step needs anyway. No gradient may change after."""
        return self._wrappers[optimizer].measure().norm

    def step(
        self, optimizer: Optimizer, max_norm: float | None, keep_grads: bool = False, **kwargs: Any
    ) -> Tensor:
        """Returns whether it was skipped. ``keep_grads`` leaves the gradients, masters' too."""
        wrapper = self._wrappers[optimizer]
        holders = wrapper._masters.params() + params_of(optimizer) if keep_grads else []
        kept = existing_gradients(holders)
        wrapper.next_step = _Step(max_norm, kwargs)
        with autocast_off():  # it may be inside `computing`, and some optimizers multiply matrices
            result = wrapper.step()
        self.settings.count(result.skipped)
        with torch.DisableTorchFunctionSubclass():  # a scaled gradient stays so
            for param, grad in kept.items():
                set_gradient(param, grad)
        for other in self._wrappers.values():  # the next pass takes the scale as it is now
            other._scale_in_use = None
        return result.skipped

    def fp32_model(self, for_saving: bool = False) -> contextlib.AbstractContextManager[None]:
        return self._cast.lifted("save" if for_saving else "edit")

    def release(self) -> None:
        """Leave the model in fp32; or as it came, if that was in 16 bits and mostly frozen."""
        if not self._cast.is_released:
            self._cast.release(spares_base=True)
        self._wrappers = {}


@dataclasses.dataclass
class _Step:
    max_norm: float | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


class _Hosted(MixedPrecision):
    """One optimizer of a HostedRun."""

    def __init__(
        self, model: nn.Module, settings: Settings, cure: str, optimizer: Optimizer, is_cast: bool
    ) -> None:
        self._settings, self._is_cast, self.next_step = settings, is_cast, _Step()
        self._cure = cure
        dtype = settings.policy.dtype or torch.float16
        super().__init__(
            model, optimizer, settings.opt_level, dtype=dtype, loss_scale=settings.scaler
        )
        self._hooks = [
            optimizer.register_state_dict_post_hook(_without_masters),
            optimizer.register_load_state_dict_pre_hook(self._with_masters),
        ]

    def _cast_model(self, policy: Policy, exact_frozen: bool, optimizer: Optimizer) -> ByParam:
        if self._is_cast:
            return {}
        return super()._cast_model(self._settings.policy, self._settings.exact_frozen, optimizer)

    def _take_optimizer(self) -> None:
        super()._take_optimizer()
        cast(StepGuard, self._guard).cure = self._cure

    def _report_unscaled_loss(self) -> None:
        raise RuntimeError(f"these gradients are of a loss that was not scaled. {self._cure}")

    def _update(self, params: list[Tensor]) -> GradientCheck:
        step = functools.partial(self._masters.optimizer.step, **self.next_step.options)
        with self._step_gradients(params) as scaled:
            return self._engine.step(step, *scaled, self.next_step.max_norm)[0]

    @contextlib.contextmanager
    def scaled(self, loss: Tensor) -> Iterator[Tensor]:
        with self._backward_pass(loss) as scale:
            yield multiplied(loss, scale)

    def measure(self) -> GradientCheck:
        with self._working(), self._step_gradients(self._masters.params()) as scaled:
            return self._engine.measure(*scaled)

    def retire(self) -> None:
        """Another optimizer takes over, and finds this one's digits on the host."""
        self._cast.exact.keeps_frozen = True
        self._cast.remove(self)
        self._let_go()

    def _let_go(self) -> None:
        for hook in self._hooks:
            hook.remove()
        super()._let_go()

    def _with_masters(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """The masters have come with the model's weights, and must outlast this load."""
        check_keys("the saved optimizer", saved, ())
        check_optimizer_layout(saved, optimizer.param_groups)
        check_same_kind(saved, optimizer)
        masters, states = self._masters, dict(saved["state"])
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
