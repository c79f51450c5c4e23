"""MixedPrecision: a policy for the model, a loss scaler and the step engine, behind one API."""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from halfstep.amp.forward.policy import Policy, device_types_of
from halfstep.amp.forward.wrap import backward_in
from halfstep.amp.forward.wrapping_order import broadcast_masters, check_not_replaced
from halfstep.amp.interop.averaging import note_average
from halfstep.amp.interop.ddp import note_ddp
from halfstep.amp.interop.replaced import check_same_parameters
from halfstep.amp.scaler import LossScaler, make_scaler, multiplied
from halfstep.amp.step import checkpoint as _checkpoint
from halfstep.amp.step.backward_pass import BackwardPass
from halfstep.amp.step.engine import GradientCheck, StepEngine
from halfstep.amp.step.gradients import StepGradients, existing_gradients
from halfstep.amp.step.guard import StepGuard, guard_of, remove_guard
from halfstep.amp.step.scaled_gradient import mark_scaled
from halfstep.amp.weights.cast_model import CastModel
from halfstep.amp.weights.masters import (
    ByParam,
    Masters,
    attach_masters,
    check_swappable,
    params_of,
    stored_digits,
)
from halfstep.amp.weights.owners import all_step_gradients
from halfstep.core.checks import check_number
from halfstep.core.optimizer_state.interrupts import forget_torn_step, warn_of_torn_step, whole_step
from halfstep.core.optimizer_state.saved_precision import restore_digits_on_load
from halfstep.core.optimizer_state.saved_state import check_keys, check_version, saved_number
from halfstep.core.optimizer_state.step_protocol import is_fused
from halfstep.core.optimizer_state.zero_redundancy import watch_consolidation
from halfstep.core.torch_private import join_is_enabled, uncompiled, version_of

nn.modules.module.register_module_module_registration_hook(note_average)
nn.modules.module.register_module_module_registration_hook(note_ddp)

VERSION = 2  # which only compact state needs; any other is saved as version 1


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
        exact_frozen: at O2 and O3, keep the unrounded values of weights that do not train, in
            host memory, so that ``fp32_model`` and ``release`` can give them back.

    Example::

        mp = MixedPrecision(model, FusedAdam(model.parameters()), "O2", max_grad_norm=1.0)
        for batch in batches:
            mp.backward(model(**batch).loss)
            mp.step()
    """

    # Older pickles lack these.
    _guard: StepGuard | None = None
    _digits_hook: RemovableHandle | None = None
    _joining: Any = None  # the DistributedDataParallel whose join() is under way
    _graded: list[int] | None = None  # the ids of the last step's parameters with gradients
    _versions: list[int] | None = None  # of the gradients after the last pass, with a user's scaler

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
        exact_frozen: bool = True,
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
        self._scaler = make_scaler(loss_scale, policy.dtype == torch.float16)
        self._has_own_limits = isinstance(loss_scale, LossScaler)
        self._max_grad_norm = max_grad_norm
        self._dtype = policy.dtype

        self._cast = CastModel.of(self._model)
        self._cast.check_lowered("MixedPrecision()")
        check_same_parameters(self._cast, optimizer)
        masters = attach_masters(
            optimizer, opt_level != "O3", lambda: self._cast_model(policy, exact_frozen, optimizer)
        )
        self._engine = StepEngine(masters, self._scaler._process_group)
        self._gradients = StepGradients(self._engine)
        self._take_optimizer()
        self._cast.exact.hand_over(masters)
        types = device_types_of(self._model)
        # Only for a split model. Any other is where its loss is, even if it is moved later.
        self._spans_cpu = len(types) > 1 and "cpu" in types
        if params := params_of(optimizer):
            self._scaler._state.move_to(params[0].device)

        self._steps = 0
        self._has_started = False
        self._observers: list[Any] = []  # TensorBoardLoggers
        self._last_scale: Tensor | None = None
        # A copy of the scale at this step's first backward. A shared scaler may move meanwhile.
        self._scale_in_use: Tensor | None = None

    def _cast_model(self, policy: Policy, exact_frozen: bool, optimizer: Optimizer) -> ByParam:
        return self._cast.apply(policy, exact_frozen, optimizer)

    def __del__(self) -> None:
        """The model may outlive this object, and still be saved or wrapped again."""
        if self._guard is None or sys.is_finalizing() or self._scaler._state.is_capturing():
            return
        if guard_of(self._masters.optimizer) is self._guard:
            self._cast.remove(self)

    def __getstate__(self) -> dict[str, Any]:
        if self._gradients.has_pass:
            self._gradients.unscale()  # they may be saved beside this object
        return {**self.__dict__, "_observers": [], "_joining": None, "_graded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_engine" not in state:  # an older pickle
            self._engine = StepEngine(vars(self).pop("_masters"))
        if "_gradients" not in state:  # one from when gradients held the scale until `unscale_`
            self._gradients = StepGradients(self._engine)
            unscaled = vars(self._engine).pop("unscaled", None) or vars(self).pop("_unscaled", None)
            if unscaled:
                self._gradients.has_pass, self._last_scale = True, self._scaler._applied
            elif self._scale_in_use is not None:
                self._scaler._applied, self._last_scale = self._scale_in_use, None
            self._scale_in_use = None
        if "_cast" not in state:
            self._cast = CastModel.of_older_pickle(self._model)
            self._take_optimizer()
        elif not self._cast.is_released and self._guard is not None:
            self._cast.add(self)
            self._guard.prepare_with(self._prepare_plain_step)

    @property
    def _masters(self) -> Masters:
        return self._engine.masters

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Backpropagate the scaled loss, as ``loss.backward(**kwargs)``. Several calls accumulate.

        Afterwards ``.grad`` is the true gradient, to be clipped, logged or edited as in fp32.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a Tensor, got {type(loss).__name__}")
        with self._backward_pass(loss) as scale:
            is_usual = type(loss) is Tensor and loss.dtype is torch.float32 and not loss.dim()
            if scale is None or not is_usual or loss.device != scale.device or "gradient" in kwargs:
                multiplied(loss, scale).backward(**kwargs)
            else:  # starting from the scale saves three ops. It is copied, as a leaf may keep it
                loss.backward(scale.clone(), **kwargs)

    def unscale_(self) -> None:
        """Give 16-bit parameters fp32 gradients, which they share with ``master_params()``.

        Reading a scaled gradient, or that of a master, does the same.
        """
        self._cast.check_lowered("unscale_()")
        with self._working():
            self._notice_changes(existing_gradients(self._masters.params()))
            self._follow_scaler()
            self._gradients.unscale()

    def master_params(self) -> Iterator[Tensor]:
        """The fp32 tensor behind each of the optimizer's parameters that is not frozen.

        An edit of one reaches the model at once.
        """
        if self._cast.is_lifted:
            return (self._cast.shown(p) for p in self._masters.params() if p.requires_grad)
        with self._working(hands_over=True):
            masters = self._masters.current(p for p in self._masters.params() if p.requires_grad)
            self._masters.watch(masters)
        return iter(masters.values())

    def step(self) -> StepResult:
        """Unscale, check, clip, update, clear the gradients, and adjust the scale.

        If a gradient is not finite, on any rank, the weights and the optimizer stay as they are.
        """
        self._cast.check_lowered("step()")
        with self._working(), whole_step(self._masters.optimizer):
            params = self._masters.params()
            try:
                check = self._update(params)
            except (KeyboardInterrupt, SystemExit):
                self._end_step(params)  # some of these gradients may have been applied
                raise
            self._end_step(params)
            result = StepResult(check.skipped, check.norm, self._scaler._move_scale([check]))
            try:
                self._scaler._conclude([check], self._describe, self._model)
            finally:
                if not self._scaler._state.is_capturing():
                    self._count_step(result)
        return result

    @contextlib.contextmanager
    def fp32_model(self) -> Iterator[None]:
        """Inside, the model is an ordinary fp32 one with the exact weights, frozen ones too.

        Edits are kept when the block ends::

            with mp.fp32_model():
                model.load_state_dict(best)
        """
        with self._cast.lifted():
            yield

    def release(self) -> None:
        """Make the model an ordinary fp32 one for good, and its optimizers ordinary ones.

        They can be wrapped anew. Gradients are dropped, and so is the optimizer's state of any
        weight that was resized.
        """
        if not self._cast.is_released:
            self._cast.release()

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
        with self._working(hands_over=True):
            if not self._masters.is_fused:  # which warns by itself
                warn_of_torn_step(self._masters.optimizer)
            saved = _checkpoint.save_optimizer(self._masters)
            version = VERSION if _checkpoint.is_compact(saved) else 1
            scaler = self._scaler.state_dict()
            return {"version": version, "steps": self._steps, "scaler": scaler, **saved}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before or after the model's own state is loaded. Gradients are dropped.

        A state that does not fit is refused before anything changes.
        """
        self._cast.check_lowered("MixedPrecision.load_state_dict()")
        name = "MixedPrecision's state"
        check_keys(name, state_dict, ("version",))
        check_version(name, state_dict["version"], VERSION)
        check_keys(name, state_dict, ("steps", "scaler", *_checkpoint.KEYS))
        steps = int(saved_number("the saved steps", state_dict["steps"]))
        scale = self._scaler._state
        loaded = scale.read(state_dict["scaler"])
        with self._working(hands_over=True):
            params = self._masters.params()
            names = self._descriptions(params)
            digits, masters = _checkpoint.load_optimizer(self._masters, state_dict, names)
            self._cast.exact.forget(stored_digits(self._masters.optimizer))
            self._end_step(params)
        if digits:  # the model's rounded weights may be loaded after this
            self._digits_hook = restore_digits_on_load(self._model, digits, masters)
        forget_torn_step(self._masters.optimizer)
        scale.resume(loaded, keep_limits=self._has_own_limits)
        self._steps = steps

    def fp32_state_dict(self) -> dict[str, Any]:
        """``model.state_dict()`` with a copy of its exact fp32 values for each 16-bit weight."""
        with self._cast.lowered():
            return self._cast.exact_state(self._model.state_dict(keep_vars=True))

    def _take_optimizer(self) -> None:
        scales = self._dtype == torch.float16 or not self._scaler._state.rules.is_one
        clips = self._max_grad_norm is not None
        self._guard = StepGuard(self._masters.optimizer, scales=scales, clips=clips)
        self._guard.prepare_with(self._prepare_plain_step)
        self._cast.add(self)
        watch_consolidation(self._masters.optimizer)

    def _let_go(self) -> None:
        """The model has been released."""
        optimizer = self._masters.optimizer
        self._end_step([])
        self._masters.stop_watching()
        all_step_gradients.discard(self._gradients)
        if guard_of(optimizer) is self._guard:
            remove_guard(optimizer)
            self._masters.detach(resized=self._cast.resized())

    @contextlib.contextmanager
    def _working(self, hands_over: bool = False) -> Iterator[None]:
        """The context for any work on the optimizer or its masters."""
        if self._cast.is_released:
            raise RuntimeError("this MixedPrecision has been released; build a new one to go on")
        with self._cast.lowered():
            self._refit()
            with self._masters.unwatched():
                try:
                    if hands_over:
                        self._cast.exact.hand_over(self._masters)
                    yield
                except (RuntimeError, ValueError):  # this check may know the cause
                    check_same_parameters(self._cast, self._masters.optimizer)
                    raise

    def _refit(self) -> None:
        """Follow a later MixedPrecision on this optimizer, or a change in how that can step."""
        masters = self._masters
        if guard_of(masters.optimizer) is not self._guard:
            self._engine.masters = attach_masters(masters.optimizer, masters.lasting, dict)
            self._take_optimizer()
            self._cast.exact.hand_over(self._masters)
        elif not masters.is_lending():
            self._engine.masters = masters.refitted()

    @contextlib.contextmanager
    def _backward_pass(self, loss: Tensor) -> Iterator[Tensor | None]:
        """The context for a backward pass. Gives the scale for the loss, or None for 1."""
        self._cast.check_lowered("backward()")
        with self._working():
            scale = self._scale_for_backward(loss)
            with (
                BackwardPass(loss, scale, self._gradients, self._cast.given),
                backward_in(self._cast.dtype or self._dtype, loss.is_cpu or self._spans_cpu),
            ):
                yield scale
            if self._has_own_limits:
                self._versions = self._gradient_versions()

    def _scale_for_backward(self, loss: Tensor) -> Tensor | None:
        scaler = self._scaler
        self._follow_scaler()
        scaler._applied, scaler._has_true_gradients = None, True
        scale = scaler._value_for(loss)
        if not scaler._state.rules.is_one:
            if self._scale_in_use is None:
                self._scale_in_use = scale.clone()
        elif self._cast.dtype == torch.float16 != self._dtype:
            raise RuntimeError(
                "a later MixedPrecision has put this model into fp16, for which this one has no "
                "loss scale; use that one, or build this one with the same level and dtype"
            )
        return self._scale_in_use

    def _follow_scaler(self) -> None:
        """A user who has the LossScaler may run ``scaler.scale(loss).backward()`` instead."""
        applied = self._scaler._applied
        if applied is None or applied is self._last_scale:
            return
        self._last_scale, gradients = applied, self._gradients
        if not gradients.has_pass:
            scaled = existing_gradients(self._masters.params())
            mark_scaled(scaled, applied.clone(), gradients.unscale)
            gradients.has_pass, self._versions = bool(scaled), self._gradient_versions()
        elif self._versions != self._gradient_versions():
            raise RuntimeError(
                "scaler.scale(loss).backward() has added scaled gradients to true ones; within "
                "one step, use either that or mp.backward(loss)"
            )

    def _gradient_versions(self) -> list[int]:
        with torch.DisableTorchFunctionSubclass():
            return list(map(version_of, existing_gradients(self._masters.params()).values()))

    def _update(self, params: list[Tensor]) -> GradientCheck:
        with self._step_gradients(params) as scaled:
            return self._engine.step(self._masters.optimizer.step, *scaled, self._max_grad_norm)[0]

    def _count_step(self, result: StepResult) -> None:
        self._steps += 1
        for observer in self._observers:
            observer._see_result(self._steps, result)

    def _start(self) -> None:
        """Before the first step. By now the model has been wrapped or sharded."""
        params = self._masters.params()
        check_not_replaced(self._model, params)
        if self._masters.lasting:
            broadcast_masters(params, self._masters.digits)
        self._has_started = True

    def _start_join(self, ddp: nn.Module) -> None:
        """Every rank gets here, even one that has no inputs and so takes no step."""
        if not self._has_started:
            with self._working(hands_over=True):
                self._start()
        self._joining = ddp

    def _notice_changes(self, with_gradients: Iterable[Tensor]) -> None:
        """Replacing, freezing or unfreezing a parameter changes which of them have gradients."""
        graded = list(map(id, with_gradients))
        if graded != self._graded or not self._has_started:  # the checks are not free
            self._cast.exact.hand_over(self._masters)
            if not self._has_started:
                self._start()
            check_same_parameters(self._cast, self._masters.optimizer)
            self._cast.forget_removed()
            self._graded = graded

    def _prepare_plain_step(self) -> None:
        self._cast.check_lowered("optimizer.step()")
        self._notice_changes(param for param in self._masters.params() if param.grad is not None)

    @contextlib.contextmanager
    def _step_gradients(self, params: list[Tensor]) -> Iterator[tuple[ByParam, Tensor | None]]:
        """The gradients for a step, and the scale that they still hold."""
        self._follow_scaler()
        is_joining = self._joining is not None and join_is_enabled(self._joining)
        self._engine.ranks = "alone" if is_joining else self._scaler._process_group
        with self._gradients.at_one_scale(params) as (gradients, scale):
            self._notice_changes(gradients)
            if gradients and not (self._gradients.has_pass or self._scaler._state.rules.is_one):
                self._report_unscaled_loss()
            missing_scale = self._scale_in_use if scale is None else None
            for observer in self._observers:
                observer._see_gradients(self._steps + 1, gradients, missing_scale)
            yield gradients, scale

    def _report_unscaled_loss(self) -> None:
        warnings.warn(
            "no loss was scaled in this step, so small fp16 gradients may have become zero: call "
            "mp.backward(loss), not loss.backward()",
            RuntimeWarning,
            stacklevel=6,
        )

    def _end_step(self, params: list[Tensor]) -> None:
        for param in params:
            param.grad = None
        self._gradients.end_step()
        if self._digits_hook is not None:
            self._digits_hook.remove()
        self._scale_in_use = self._digits_hook = None

    def _descriptions(self, params: list[Tensor]) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {p: repr(name) for name, p in self._model.named_parameters()}
        return {p: names.get(p) or f"a parameter of shape {tuple(p.shape)}" for p in params}

    def _describe(self, param: Tensor) -> str:
        return self._descriptions([param])[param]
