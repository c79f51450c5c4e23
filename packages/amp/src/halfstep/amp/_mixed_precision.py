"""MixedPrecision: a policy for the model, a loss scaler and the step engine, behind one API."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.amp import _checkpoint
from halfstep.amp._distributed import broadcast_masters, check_not_replaced
from halfstep.amp._scaler import LossScaler, static_scaler
from halfstep.amp._wrap import backward_in
from halfstep.amp.engine import StepEngine, gradients_of
from halfstep.amp.masters import Masters, attach_masters, check_swappable, params_of
from halfstep.amp.policy import Policy, device_types_of
from halfstep.amp.scale_state import check_scale
from halfstep.core.checks import check_number
from halfstep.core.saved_state import check_keys, check_version, saved_number
from halfstep.core.step_protocol import is_fused
from halfstep.core.tensors import HALF_DTYPES, moved
from halfstep.core.torch_private import uncompiled
from halfstep.core.weight_storage import storage_in

VERSION = 1


class StepResult(NamedTuple):
    """Scalar tensors: nothing waits for the device until one is read."""

    skipped: Tensor
    grad_norm: Tensor  # of the unscaled gradients, before clipping; not finite if skipped
    loss_scale: Tensor  # as this step left it


class MixedPrecision:
    """Trains a model in 16 bits: casts it in place, scales the loss, and steps the optimizer.

    ======  ============================================================
    O0      fp32
    O1      torch's autocast over fp32 weights
    O2      16-bit weights, with fp32 masters that the optimizer updates
    O3      16-bit weights with no masters
    ======  ============================================================

    Args:
        optimizer: any torch optimizer that needs no closure. With FusedAdam, a step is two passes
            over memory and never waits for the device.
        dtype: ``torch.float16`` or ``torch.bfloat16``.
        loss_scale: a number, a LossScaler, or "dynamic", which is a default LossScaler for fp16
            and 1 where there is fp32's range anyway. Overflowing steps are always skipped.
        max_grad_norm: clip the gradients to this global L2 norm.
        cast_inputs: at O2 and O3, cast floating inputs other than ``labels`` to ``dtype``.
        keep_fp32: names of submodules, with ``*`` as a wildcard, that keep fp32 weights and
            compute in fp32.

    Example::

        mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2", max_grad_norm=1.0)
        for batch in batches:
            mp.backward(model(**batch).loss)
            mp.step()
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        opt_level: str = "O1",
        *,
        dtype: torch.dtype = torch.float16,
        loss_scale: str | float | LossScaler = "dynamic",
        max_grad_norm: float | None = None,
        cast_inputs: bool = True,
        keep_fp32: str | Iterable[str] = (),
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        policy = Policy.of_level(opt_level, dtype, cast_inputs, keep_fp32)
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, 0)
            if max_grad_norm == 0:
                raise ValueError("max_grad_norm must be above 0; None turns clipping off")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError("LBFGS needs a closure, which cannot be combined with loss scaling")
        self._model = uncompiled(model)
        check_not_replaced(self._model, params_of(optimizer))
        if policy.rounds_weights and not is_fused(optimizer):
            check_swappable(optimizer, lasting=opt_level == "O2")
        self._scaler = _make_scaler(loss_scale, policy.dtype == torch.float16)
        self._has_own_limits = isinstance(loss_scale, LossScaler)
        self._max_grad_norm = max_grad_norm
        self._dtype = policy.dtype

        masters = attach_masters(optimizer, opt_level != "O3", lambda: policy.apply(self._model))
        self._engine = StepEngine(masters, self._scaler._process_group)
        types = device_types_of(self._model)
        # Only for a split model. Any other is where its loss is, even if it is moved later.
        self._spans_cpu = len(types) > 1 and "cpu" in types
        if params := params_of(optimizer):
            self._scaler._state.move_to(params[0].device)

        self._steps = 0
        self._has_started = False
        self._observers: list[Any] = []  # TensorBoardLoggers
        self._last_scale: Tensor | None = None
        # The scale at this step's first backward. A shared scaler may change before the step.
        self._scale_in_use: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_observers": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_engine" not in state:  # an older pickle
            self._engine = StepEngine(vars(self).pop("_masters"), None, vars(self).pop("_unscaled"))

    @property
    def _masters(self) -> Masters:
        return self._engine.masters

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Scale the loss and call its ``backward(**kwargs)``. Several calls accumulate."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a Tensor, got {type(loss).__name__}")
        if self._engine.unscaled is not None:
            if any(param.grad is not None for param in self._masters.params()):
                raise RuntimeError(
                    "backward() after unscale_() would add scaled gradients to unscaled ones; "
                    "call step() first, or drop the gradients with optimizer.zero_grad()"
                )
            self._end_step([])
        if self._scale_in_use is None:
            self._scale_in_use = self._scaler._value_for(loss).clone()
        with backward_in(self._dtype, loss.is_cpu or self._spans_cpu):
            self._scaler._multiply(loss, self._scale_in_use).backward(**kwargs)

    def unscale_(self) -> None:
        """Put the true fp32 gradients on ``master_params()``, to clip them or look at them."""
        if self._engine.unscaled is None:
            self._engine.unscale(*self._scaled_gradients(self._masters.params()))

    def master_params(self) -> Iterator[Tensor]:
        """The fp32 tensor behind each of the optimizer's parameters that is not frozen."""
        params = [param for param in self._masters.params() if param.requires_grad]
        return iter(self._masters.current(params).values())

    def step(self) -> StepResult:
        """Unscale, check, clip, update, clear the gradients, and adjust the scale.

        If a gradient is not finite, on any rank, the weights and the optimizer stay as they are.
        """
        params = self._masters.params()
        gradients = None if self._engine.unscaled else self._scaled_gradients(params)
        check, _ = self._engine.step(self._masters.optimizer.step, gradients, self._max_grad_norm)
        self._end_step(params)
        try:
            self._scaler._conclude([check], self._describe)
        finally:
            result = StepResult(check.skipped, check.norm, self._scaler._state.value.clone())
            if not self._scaler._state.is_capturing():
                self._count_step(result)
        return result

    def after_replay(self, result: StepResult) -> None:
        """Do the host's part of a step that a CUDA graph has just replayed.

        That counts the step, logs it, and raises DivergenceError when it is due. ``result`` is
        what ``step`` returned during the capture::

            with torch.cuda.graph(graph):
                mp.backward(model(batch))
                result = mp.step()
            graph.replay()
            mp.after_replay(result)
        """
        if not isinstance(result, StepResult):
            raise TypeError(f"result must be what step() returned, got {type(result).__name__}")
        if self._scaler._captured is not None:  # with no capture, the call below raises
            # The next replay overwrites the result, and a logger reads it later.
            self._count_step(StepResult(*map(Tensor.clone, result)) if self._observers else result)
        self._scaler.after_replay()

    def state_dict(self) -> dict[str, Any]:
        """Optimizer, masters and scale: with ``model.state_dict()``, a whole checkpoint."""
        return {
            "version": VERSION,
            "steps": self._steps,
            "scaler": self._scaler.state_dict(),
            **_checkpoint.save_optimizer(self._masters),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before or after the model's own state is loaded. Gradients are dropped.

        A state that does not fit is refused before anything changes.
        """
        name = "MixedPrecision's state"
        check_keys(name, state_dict, ("version",))
        check_version(name, state_dict["version"], VERSION)
        check_keys(name, state_dict, ("steps", "scaler", *_checkpoint.KEYS))
        steps = int(saved_number("the saved steps", state_dict["steps"]))
        scale = self._scaler._state
        loaded = scale.read(state_dict["scaler"])
        params = self._masters.params()
        _checkpoint.load_optimizer(self._masters, state_dict, self._descriptions(params))
        # A static scale follows from a run's dtype and arguments. If those differ, keep this run's.
        if loaded.rules == scale.rules or not (loaded.rules.is_static or scale.rules.is_static):
            scale.assign(loaded, keep_limits=self._has_own_limits)
        self._steps = steps
        self._end_step(params)

    @torch.no_grad()
    def fp32_state_dict(self) -> dict[str, Any]:
        """``model.state_dict()`` with each 16-bit weight replaced by a copy of its fp32 master."""
        state = self._model.state_dict(keep_vars=True)
        optimized = set(self._masters.params())
        exported: dict[Tensor, Tensor] = {}  # tied weights stay tied
        for key, value in state.items():
            if not isinstance(value, Tensor):
                continue
            if value not in exported and value.dtype in HALF_DTYPES:
                kept = self._masters.weight_state(value) if value in optimized else {}
                exported[value] = storage_in(kept).read(value, kept)
            state[key] = exported[value] if value in exported else value.detach()
        return state

    def _count_step(self, result: StepResult) -> None:
        self._steps += 1
        for observer in self._observers:
            observer._see_result(self._steps, result)

    def _scaled_gradients(self, params: list[Tensor]) -> tuple[dict[Tensor, Tensor], Tensor]:
        self._engine.masters = self._masters.refitted()
        if not self._has_started:  # by now the model has been wrapped or sharded
            check_not_replaced(self._model, params)
            if self._masters.lasting:
                broadcast_masters(params, self._masters.current)
            self._has_started = True
        gradients = gradients_of(params)
        scale = self._scale_of(gradients)
        for observer in self._observers:
            observer._see_gradients(self._steps + 1, gradients)
        return gradients, scale

    def _scale_of(self, gradients: Mapping[Tensor, Tensor]) -> Tensor:
        """The scale in the gradients. Another object with our scaler may have run backward."""
        scaler = self._scaler
        scale = scaler._applied if self._scale_in_use is None else self._scale_in_use
        if scale is not None and (scale is self._scale_in_use or scale is not self._last_scale):
            self._last_scale = scale
            return moved(scale, scaler._state.value.device)
        if gradients and not scaler._state.rules.is_static:
            warnings.warn(
                "these gradients are being divided by the loss scale, but no loss was multiplied "
                "by it: call mp.backward(loss), not loss.backward(). Two MixedPrecision objects "
                "on one loss must share a LossScaler",
                RuntimeWarning,
                stacklevel=4,
            )
        return scaler._state.value

    def _end_step(self, params: list[Tensor]) -> None:
        for param in params:
            param.grad = None
        self._engine.end_step()
        self._scale_in_use = None

    def _descriptions(self, params: list[Tensor]) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {p: repr(name) for name, p in self._model.named_parameters()}
        return {p: names.get(p) or f"a parameter of shape {tuple(p.shape)}" for p in params}

    def _describe(self, param: Tensor) -> str:
        return self._descriptions([param])[param]


def _make_scaler(loss_scale: str | float | LossScaler, needs_scale: bool) -> LossScaler:
    if isinstance(loss_scale, LossScaler):
        return loss_scale
    if loss_scale == "dynamic":
        return LossScaler() if needs_scale else static_scaler(1.0)
    if not isinstance(loss_scale, (int, float)):
        error = ValueError if isinstance(loss_scale, str) else TypeError
        raise error(f'loss_scale must be "dynamic", a number or a LossScaler, got {loss_scale!r}')
    check_scale("loss_scale", loss_scale)
    return static_scaler(loss_scale)
