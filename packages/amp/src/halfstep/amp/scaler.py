"""The loss scaler."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.amp.forward.large_inputs import describe_overflowing_input
from halfstep.amp.step.engine import GradientCheck, StepEngine, gradients_of
from halfstep.amp.step.guard import guard_of
from halfstep.amp.step.scale_state import DivergenceError, Rules, ScaleState, check_scale
from halfstep.amp.weights.masters import Masters, params_of
from halfstep.core.optimizer_state.saved_state import renamed
from halfstep.core.optimizer_state.step_protocol import Handover, is_fused
from halfstep.core.tensors import HALF_DTYPES, moved, sum_dtype

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Outputs = TypeVar("Outputs", bound=Tensor | Iterable[Any])
Describe = Callable[[Tensor], str]  # names a parameter in a message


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

    # The arguments of `_check_divergence` for the step last recorded into a CUDA graph.
    _captured: tuple[list[GradientCheck], Describe, nn.Module | None] | None = None

    _applied: Tensor | None = None  # by the latest `scale`, unless `mp.backward` has run since
    _has_true_gradients = False  # whether `mp.backward`, and not `scale`, was the last to use it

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
        self._state = ScaleState(init_scale, rules)
        self._process_group = process_group
        # Which optimizers have been checked, and which stepped, since the last `update`.
        self._checks: dict[Optimizer, GradientCheck] = {}
        self._stepped: set[Optimizer] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_captured": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(renamed(state, _scale="_state", _verdicts="_checks"))

    def scale(self, outputs: Outputs) -> Outputs:
        """Multiply a loss, or each of a list or tuple of them, by the scale, in at least fp32."""
        if isinstance(outputs, (list, tuple)):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"outputs must be a Tensor, list or tuple, got {type(outputs).__name__}"
            )
        self._applied, self._has_true_gradients = self._value_for(outputs).detach(), False
        return multiplied(outputs, self._applied)  # type: ignore[return-value]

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
        engine = StepEngine(Masters(optimizer), self._process_group)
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
        engine = StepEngine(Masters(optimizer), self._process_group)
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
            self._move_scale(found := list(checks.values()))
            self._conclude(found, functools.partial(_describe, list(checks)))

    def after_replay(self) -> None:
        """Call after each replay of a CUDA graph that holds ``update``, to get DivergenceError."""
        if self._captured is None:
            raise RuntimeError("after_replay() needs a step that was captured in a CUDA graph")
        self._check_divergence(*self._captured)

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
        self._state.assign(self._state.read(state_dict))
        self._checks, self._stepped = {}, set()

    def _value_for(self, loss: Tensor) -> Tensor:
        """The scale, which follows the first loss to its device."""
        if self._state.value.is_cpu:
            self._state.move_to(loss.device)
        return self._state.value

    def _in_gradients(self) -> Tensor | None:
        return None if self._has_true_gradients else self._state.value

    def _move_scale(self, checks: list[GradientCheck]) -> Tensor:
        """Returns a copy of the new scale."""
        skipped = functools.reduce(torch.logical_or, [check.skipped for check in checks])
        return self._state.update(moved(skipped, self._state.value.device), on_kernels=True)

    def _conclude(
        self, checks: list[GradientCheck], describe: Describe, model: nn.Module | None = None
    ) -> None:
        """Once the scale has moved: raise if training has diverged."""
        if self._state.is_capturing():
            self._captured = checks, describe, model
        else:
            self._check_divergence(checks, describe, model)

    def _check_divergence(
        self, checks: list[GradientCheck], describe: Describe, model: nn.Module | None
    ) -> None:
        if self._state.has_diverged():
            culprits = [param for check in checks for param in check.culprits()]
            finding = None if model is None else describe_overflowing_input(model)
            raise DivergenceError(_explain(self._state.rules, culprits, describe, finding))


def multiplied(loss: Tensor, scale: Tensor | None) -> Tensor:
    """``loss * scale``, in at least fp32."""
    loss = loss.to(sum_dtype(loss))
    return loss if scale is None else loss * moved(scale, loss.device)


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


def _explain(rules: Rules, culprits: list[Tensor], describe: Describe, finding: str | None) -> str:
    """Only two of the culprits are described, since each is searched for among all parameters."""
    if not culprits:
        cause = "The overflow is on another rank, or in the norm of all gradients together."
    elif len(culprits) == 1:
        cause = f"The gradient of {describe(culprits[0])} is inf or NaN."
    else:
        first, last = describe(culprits[0]), describe(culprits[-1])
        cause = f"{len(culprits)} gradients are inf or NaN, from {first} to {last}."
    lower = "a dynamic loss scale" if rules.is_static else "a lower min_scale"
    advice = finding or (
        "Run one batch under halfstep.amp.find_overflow(model) to see where it starts. Then check "
        "the data for NaN, or try a lower learning rate, dtype=torch.bfloat16, keep_fp32, or "
        f"{lower}."
    )
    return (
        f"{rules.max_skipped_steps} steps in a row were skipped at the lowest loss scale, "
        f"{rules.min_scale:g}. {cause} The weights are those of the last good step. {advice}"
    )
