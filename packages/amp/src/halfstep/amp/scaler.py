"""LossScaler, the front for a loop that manages autocast itself."""

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from halfstep.amp.step.engine import GradientCheck, StepEngine, gradients_of
from halfstep.amp.step.guard import guard_of
from halfstep.amp.step.loss_scale import LossScale, multiplied
from halfstep.amp.step.scale_state import Rules, ScaleState, check_scale
from halfstep.amp.weights.masters import Masters, params_of
from halfstep.core.optimizer_state.step_protocol import Handover, is_fused
from halfstep.core.tensors import HALF_DTYPES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Outputs = TypeVar("Outputs", bound=Tensor | Iterable[Any])


class LossScaler:
    """Multiplies the loss by a scale, so that small fp16 gradients do not become zero.

    A step whose gradients are not finite, once unscaled, is skipped, and the scale is multiplied
    by ``backoff_factor``. After ``growth_interval`` good steps in a row it is multiplied by
    ``growth_factor``. It stays between ``min_scale`` and ``max_scale``; make them equal for a
    static scale. After ``max_skipped_steps`` skips in a row at ``min_scale``, ``update`` raises
    DivergenceError; None means never.

    Under torch.distributed, all ranks of ``process_group`` (by default, all ranks) must step
    together: they share one decision and so one scale.

    The methods are those of ``torch.amp.GradScaler``::

        scaler = LossScaler()
        with torch.autocast("cuda"):
            loss = model(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)  # only if you clip or look at the gradients
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
        max_scale: float = 2.0**24,
        max_skipped_steps: int | None = 50,
        *,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        rules = Rules(
            growth_factor, backoff_factor, growth_interval, min_scale, max_scale, max_skipped_steps
        )
        rules.check_allows("init_scale", init_scale)
        self._loss_scale = LossScale(ScaleState(init_scale, rules), process_group)
        # Which optimizers have been checked, and which stepped, since the last `update`.
        self._checks: dict[Optimizer, GradientCheck] = {}
        self._stepped: set[Optimizer] = set()

    @property
    def _state(self) -> ScaleState:
        return self._loss_scale.state

    def scale(self, outputs: Outputs) -> Outputs:
        """Multiply a loss, or each of a list or tuple of them, by the scale, in at least fp32."""
        if isinstance(outputs, (list, tuple)):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"outputs must be a Tensor, list or tuple, got {type(outputs).__name__}"
            )
        scale = self._loss_scale
        scale.applied, scale.has_true_gradients = scale.value_for(outputs).detach(), False
        return multiplied(outputs, scale.applied)  # type: ignore[return-value]

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, in place; at most once a step."""
        if optimizer in self._checks:
            done = "step" if optimizer in self._stepped else "unscale_"
            raise RuntimeError(f"{done}() was already called for this optimizer since update()")
        params = _params_to_step(optimizer)
        for param in params:
            if param.grad is not None and param.grad.dtype in HALF_DTYPES:
                raise ValueError(
                    f"the gradient of {_describe([optimizer], param)} is {param.grad.dtype}, and "
                    "unscaling it in place would round away its small values; use "
                    "halfstep.amp.MixedPrecision, which unscales into fp32"
                )
        engine = StepEngine(Masters(optimizer), self._loss_scale.process_group)
        self._checks[optimizer] = engine.unscale(gradients_of(params), self._in_gradients())[0]

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale if that is still to do, and step unless a gradient is not finite.

        FusedAdam does both itself, also for 16-bit gradients, and with no wait for the device.
        """
        if kwargs.get("closure") is not None or any(map(callable, args)):
            raise ValueError("a closure would recompute the gradients after they were checked")
        if optimizer in self._stepped:
            raise RuntimeError("step() was already called for this optimizer since update()")
        params = _params_to_step(optimizer)
        if not (fused := is_fused(optimizer)) and optimizer not in self._checks:
            self.unscale_(optimizer)
        engine = StepEngine(Masters(optimizer), self._loss_scale.process_group)
        step = functools.partial(optimizer.step, *args, **kwargs)
        if check := self._checks.get(optimizer):
            result = engine.update(step, Handover(found_inf=check.skipped), {}, fused)
        else:
            scaled = gradients_of(params), self._in_gradients()
            self._checks[optimizer], result = engine.step(step, *scaled, None)
        self._stepped.add(optimizer)
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale, once all optimizers have stepped; or set it to ``new_scale``."""
        checks = self._checks
        if new_scale is not None:
            new_scale = float(new_scale) if isinstance(new_scale, Tensor) else new_scale
            self._state.rules.check_allows("new_scale", new_scale)
            self._state.value.fill_(new_scale)
        elif not checks:
            raise RuntimeError("update() needs a step() or an unscale_() before it")
        self._checks, self._stepped = {}, set()
        if new_scale is None:
            self._loss_scale.update(found := list(checks.values()))
            self._loss_scale.check_divergence(found, functools.partial(_describe, list(checks)))

    def after_replay(self) -> None:
        """Call after each replay of a CUDA graph that holds ``update``, to get DivergenceError."""
        self._loss_scale.after_replay()

    def get_scale(self) -> float:
        """The current scale. This waits for the device."""
        return self._state.value.item()

    def is_enabled(self) -> bool:
        """Always True: even at a scale of 1, a step that overflows is skipped."""
        return True

    def get_growth_factor(self) -> float:
        return self._state.rules.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._state.change_rules(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return self._state.rules.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._state.change_rules(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return self._state.rules.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._state.change_rules(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The scale, its counters and the settings, as plain numbers."""
        return self._state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a LossScaler's or a GradScaler's state. A bad one is refused and changes nothing."""
        self._state.load_state_dict(state_dict)
        self._checks, self._stepped = {}, set()

    def _in_gradients(self) -> Tensor | None:
        """The scale that the gradients hold. ``mp.backward`` leaves none."""
        return None if self._loss_scale.has_true_gradients else self._state.value


def _params_to_step(optimizer: Optimizer) -> list[Tensor]:
    params = params_of(optimizer)
    if guard := guard_of(optimizer):  # MixedPrecision has it
        guard.check_scaler_can_step()
    return params


def make_scaler(loss_scale: str | float | LossScaler, needs_scale: bool) -> LossScaler:
    if isinstance(loss_scale, LossScaler):
        return loss_scale
    if loss_scale == "dynamic":
        return LossScaler() if needs_scale else _static_scaler(1.0)
    if not isinstance(loss_scale, (int, float)):
        error = ValueError if isinstance(loss_scale, str) else TypeError
        raise error(f'loss_scale must be "dynamic", a number or a LossScaler, got {loss_scale!r}')
    check_scale("loss_scale", loss_scale)
    return _static_scaler(loss_scale)


def _static_scaler(scale: float) -> LossScaler:
    return LossScaler(scale, min_scale=scale, max_scale=scale)


def _describe(optimizers: list[Optimizer], param: Tensor) -> str:
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            for index, candidate in enumerate(group["params"]):
                if candidate is param and "param_names" in group:
                    return repr(group["param_names"][index])
                if candidate is param:
                    return f"parameter {index} of group {number} (shape {tuple(param.shape)})"
    return f"a parameter of shape {tuple(param.shape)}"
