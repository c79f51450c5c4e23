"""A precision plugin for Lightning's Trainer."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, callbacks, strategies
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.amp import LossScaler
from halfstep.amp.hosted import HostedRun, Settings, add_hint
from halfstep.core.optimizer_state.step_protocol import is_fused
from halfstep.core.torch_private import uncompiled
from halfstep.integrations._choices import DefaultLevel, make_compact

__all__ = ["HalfstepPrecision"]

_NAMES: dict[torch.dtype | None, Any] = {
    None: "32-true",
    torch.float16: "16-mixed",
    torch.bfloat16: "bf16-mixed",
}
_UNSUPPORTED = {  # FSDPStrategy refuses this plugin by itself
    strategies.DeepSpeedStrategy: "DeepSpeed",
    strategies.ModelParallelStrategy: "ModelParallelStrategy (FSDP2)",
}
_THROUGH_LIGHTNING = "In Lightning, call self.manual_backward(loss), and step self.optimizers()"
_OUTSIDE_STEPS = (
    "Outside the *_step methods, call the module's parts inside "
    "self.trainer.precision_plugin.forward_context(), or name them in keep_fp32."
)
# Hooks that may look at the gradients, which must then be clipped in place, and not by the step.
_BEFORE_STEP = ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")
_AFTER_STEP = (
    "optimizer_step", "lr_scheduler_step", "on_train_batch_end", "on_before_zero_grad",
    "optimizer_zero_grad",
)  # fmt: skip
# These callbacks read and write the weights in these hooks. Older Lightnings lack the first.
_AVERAGERS = ("WeightAveraging", "StochasticWeightAveraging")
_AVERAGING_HOOKS = (
    "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end", "on_train_end",
    "on_validation_epoch_start", "on_validation_epoch_end",
)  # fmt: skip


class HalfstepPrecision(Precision):
    """Trains a LightningModule as ``halfstep.amp.MixedPrecision`` would, and takes its arguments.

    The level is "O1" by default, which leaves the weights as they are. It is "O2" with ``compact``,
    or if weights that train are in 16 bits already. Checkpoints hold fp32 weights, and load without
    this plugin. With ``compact``, each optimizer must be a FusedAdam, and is given compact state.

    Example::

        L.Trainer(plugins=[HalfstepPrecision()], gradient_clip_val=1.0).fit(module, loader)
    """

    def __init__(
        self,
        opt_level: str | None = None,
        *,
        dtype: torch.dtype = torch.float16,
        loss_scale: str | float | LossScaler = "dynamic",
        cast_inputs: bool = True,
        keep_fp32: str | Iterable[str] = (),
        exact_frozen: bool = True,
        compact: bool = False,
    ) -> None:
        super().__init__()
        self._is_compact = compact
        self._default_level = DefaultLevel(compact) if opt_level is None else None
        self._settings = Settings(
            "O1" if opt_level is None else opt_level,
            dtype,
            loss_scale,
            cast_inputs,
            keep_fp32,
            exact_frozen,
        )
        self.precision = _NAMES[self._settings.policy.dtype]
        self._run: HostedRun | None = None
        self._module: Any = None
        self._undo = contextlib.ExitStack()
        self._step_clips = False  # whether clipping can be left to the step's own pass
        self._max_norm: float | None = None

    @property
    def loss_scale(self) -> float:
        """The present scale. Reading it waits for the device."""
        return self._settings.scaler.get_scale()

    @property
    def skipped_steps(self) -> int:
        """How many steps have overflowed. Reading it waits for the device."""
        return self._settings.skipped_steps()

    def fp32_model(self) -> contextlib.AbstractContextManager[None]:
        """As ``MixedPrecision.fp32_model``, for a hook that averages or copies the weights."""
        return contextlib.nullcontext() if self._run is None else self._run.fp32_model()

    def convert_module(self, module: nn.Module) -> nn.Module:
        self._undo.close()
        inner: Any = uncompiled(module)
        if not isinstance(inner, LightningModule):
            raise TypeError(
                "HalfstepPrecision is for Lightning's Trainer; with Fabric, use "
                "halfstep.amp.MixedPrecision in the loop"
            )
        trainer = inner.trainer
        _check_strategy(trainer.strategy)
        if self._default_level is not None:
            self._settings.change_level(self._default_level.of(inner))
        run = HostedRun(inner, self._settings, _THROUGH_LIGHTNING)
        self._run, self._module = run, inner
        self._undo.callback(self._end_run)
        if self._settings.policy.rounds_weights:
            self._wrap_hooks(run)
        return module

    def _wrap_hooks(self, run: HostedRun) -> None:
        """Give fp32 weights to Lightning's checkpointing and weight averaging."""
        strategy = self._module.trainer.strategy
        self._in_fp32(strategy, "lightning_module_state_dict", run, for_saving=True)
        self._add_hints(strategy)
        averagers = tuple(
            getattr(callbacks, name) for name in _AVERAGERS if hasattr(callbacks, name)
        )
        for callback in _callbacks_of(self._module):
            for hook in _AVERAGING_HOOKS if isinstance(callback, averagers) else ():
                if _overrides(callback, Callback, hook):
                    self._in_fp32(callback, hook, run, for_saving=False)

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if self._module.trainer.state.fn == "fit":
            self._use(optimizers)
        return model, optimizers, lr_schedulers

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with contextlib.nullcontext() if self._run is None else self._run.computing():
            yield

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._use(model.trainer.optimizers).backward(tensor) as scaled:
            model.backward(scaled, *args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        result = closure()
        self._after_closure(model, optimizer)
        run = self._use(model.trainer.optimizers)
        run.step(optimizer, self._max_norm, self._keeps_gradients(model, optimizer), **kwargs)
        return result

    def _after_closure(self, model: LightningModule, optimizer: Any) -> None:
        """Runs the hooks before a step, and then has the module clip."""
        is_seen = _overrides_any(model, _BEFORE_STEP) or self._keeps_gradients(model, optimizer)
        self._max_norm, self._step_clips = None, not is_seen
        try:
            super()._after_closure(model, optimizer)
        finally:
            self._step_clips = False

    def _keeps_gradients(self, model: LightningModule, optimizer: Optimizer) -> bool:
        """Whether to keep gradients after the step, as torch does, because code may read them."""
        if self._settings.policy.rounds_weights:
            return False
        is_usual = model.automatic_optimization and is_fused(optimizer)
        return not is_usual or _overrides_any(model, _AFTER_STEP)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        if clip_val <= 0:
            return
        if self._step_clips and gradient_clip_algorithm == GradClipAlgorithmType.NORM:
            self._max_norm = clip_val
        else:
            self.unscale_gradients(optimizer)  # it clips the masters
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        """At O2, give the weights and their masters fp32 gradients. Reading one does the same."""
        plain = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        self._use(self._module.trainer.optimizers).unscale(plain)

    def state_dict(self) -> dict[str, Any]:
        return self._settings.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._settings.load_state_dict(state_dict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._run is not None and self._run.came_in_16_bits():  # so its weights were rounded
            self._module.load_state_dict(checkpoint["state_dict"], strict=False)
        if "MixedPrecision" in checkpoint:  # the state of Lightning's own plugin
            self.load_state_dict(checkpoint["MixedPrecision"])

    def teardown(self) -> None:
        self._undo.close()

    def _end_run(self) -> None:
        run, self._run, self._module = self._run, None, None
        if run is not None:
            run.release()

    def _use(self, optimizers: list[Optimizer]) -> HostedRun:
        """Return the run, set up for these optimizers. Lightning's Tuner replaces them mid-run."""
        if self._run is None:
            raise RuntimeError("HalfstepPrecision can backpropagate and step only inside fit()")
        if self._settings.policy.rounds_weights and not all(map(is_fused, optimizers)):
            _check_not_finetuning(self._module)
        for optimizer in optimizers if self._is_compact else ():
            make_compact(optimizer)
        self._run.use(list(optimizers))
        wrappers = self._module.optimizers()
        for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
            # It inherits zero_grad, and that of the class would clear only the masters.
            wrapper.zero_grad = functools.partial(_zero_grad, wrapper.optimizer)
        return self._run

    def _add_hints(self, strategy: Any) -> None:
        on_exception = strategy.on_exception

        def with_hint(error: BaseException) -> None:
            add_hint(error, _OUTSIDE_STEPS)
            on_exception(error)

        strategy.on_exception = with_hint
        self._undo.callback(delattr, strategy, "on_exception")

    def _in_fp32(self, owner: object, name: str, run: HostedRun, for_saving: bool) -> None:
        """Until the run ends, have one object's method see the exact fp32 weights."""
        method = getattr(owner, name)

        @functools.wraps(method)
        def lifted(*args: Any, **kwargs: Any) -> Any:
            with run.fp32_model(for_saving):
                return method(*args, **kwargs)

        setattr(owner, name, lifted)
        self._undo.callback(delattr, owner, name)


def _check_strategy(strategy: object) -> None:
    for kind, name in _UNSUPPORTED.items():
        if isinstance(strategy, kind):
            raise ValueError(
                f"HalfstepPrecision does not support {name}, which handles the weights and their "
                "precision itself; use DDP, or Lightning's own precision for this run"
            )


def _check_not_finetuning(module: LightningModule) -> None:
    if any(isinstance(callback, callbacks.BaseFinetuning) for callback in _callbacks_of(module)):
        raise ValueError(
            "Lightning's finetuning callbacks look for the weights in the optimizer's groups, "
            'where fp32 masters would be; use halfstep.optimizers.FusedAdam, or "O1"'
        )


def _zero_grad(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    optimizer.zero_grad(*args, **kwargs)


def _callbacks_of(module: LightningModule) -> list[Callback]:
    return module.trainer.callbacks  # type: ignore[attr-defined,no-any-return]


def _overrides(instance: object, base: type, name: str) -> bool:
    method = getattr(instance, name)
    return getattr(method, "__func__", method) is not getattr(base, name)


def _overrides_any(module: LightningModule, hooks: Iterable[str]) -> bool:
    """Whether the module or a callback has code in one of these hooks that is not Lightning's."""
    owners = (module, *_callbacks_of(module))
    methods = (getattr(owner, hook) for owner in owners for hook in hooks if hasattr(owner, hook))
    return any(not getattr(each, "__module__", "").startswith("lightning.") for each in methods)
