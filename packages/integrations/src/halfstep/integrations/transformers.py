"""transformers' Trainer, with halfstep's fused models, mixed precision and FusedAdam."""

import contextlib
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch import nn

from halfstep.amp import LossScaler
from halfstep.amp.hosted import (
    HostedRun,
    Settings,
    add_hint,
    drop_redundant_forward,
    widen_to_resume,
)
from halfstep.core.tensors import HALF_DTYPES
from halfstep.core.torch_private import uncompiled
from halfstep.integrations._accelerator import HostingAccelerator, Training, plain_optimizer
from halfstep.integrations._choices import DefaultLevel, make_compact
from halfstep.integrations._signature import show_signature
from halfstep.integrations._unsupported import check_arguments, check_launch, check_model
from halfstep.models import fuse
from halfstep.optimizers import FusedAdam

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]

LOSS_SCALE_FILE = "loss_scale.pt"  # not GradScaler's name, so that transformers leaves it alone
_SCALE_FILES = (LOSS_SCALE_FILE, "scaler.pt")
_ADAMW_DECAY = 0.01  # torch's default, for a group that names none
_SEE_GRADIENTS = ("on_pre_optimizer_step", "on_optimizer_step")
_THROUGH_THE_TRAINER = (
    "Inside a Trainer, call self.accelerator.backward(loss), and leave the step to Trainer"
)
_OUTSIDE_FORWARD = (
    "Only the outputs of the whole model are fp32. Call .float() on those of a part of it, cast a "
    'part\'s inputs to the dtype of its weights, or pass opt_level="O1" to the Trainer.'
)

_Base: Any = transformers.Trainer if TYPE_CHECKING else object


class _ClassOrInstanceMethod:
    """For a method that is static in transformers, and takes ``self`` in some subclasses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        return types.MethodType(self._function, owner if instance is None else instance)


class TrainerMixin(_Base):  # type: ignore[misc]
    """Gives halfstep's precision to a subclass of ``transformers.Trainer``. It comes first::

        class MyTrainer(TrainerMixin, SomeTrainer): ...

    Checkpoints hold fp32 weights, in transformers' own layout.

    Args:
        opt_level: by default "O1", which leaves the weights as they are. It is "O2" with
            ``compact``, or if weights that train are in 16 bits already; and "O0", which is fp32,
            if there is no ``dtype``.
        dtype: by default the one that the arguments name, or that the model has.
        loss_scale, cast_inputs, keep_fp32, exact_frozen: as for ``halfstep.amp.MixedPrecision``.
        fuse: whether to call ``halfstep.models.fuse`` on the model. It stays fused afterwards.
        compact: whether FusedAdam keeps compact state. Any other optimizer is then refused.
    """

    optimizer_cls_and_kwargs: Any

    def __init__(
        self,
        *args: Any,
        opt_level: str | None = None,
        dtype: torch.dtype | None = None,
        loss_scale: str | float | LossScaler = "dynamic",
        cast_inputs: bool = True,
        keep_fp32: str | Iterable[str] = (),
        exact_frozen: bool = True,
        fuse: bool = True,
        compact: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(self, transformers.Trainer):
            raise TypeError(
                f"TrainerMixin needs a subclass of transformers.Trainer, which "
                f"{type(self).__name__} is not. If it holds one, as SetFit's does, replace that"
            )
        options = loss_scale, cast_inputs, keep_fp32, exact_frozen
        checked = Settings(opt_level or "O1", dtype or torch.float16, *options)
        # Two underscores keep these apart from the names of whatever class follows the mixin.
        self.__opt_level, self.__dtype, self._fuses = opt_level, dtype, fuse
        self.__is_compact, self.__default_level = compact, DefaultLevel(compact)
        self.__options = loss_scale, cast_inputs, checked.policy.keep_fp32, exact_frozen
        self.__run: HostedRun | None = None
        self.__undo = contextlib.ExitStack()
        self.__given: dict[torch.Tensor, torch.dtype] = {}  # of weights widened in order to resume
        self.__model_dtype: torch.dtype | None = None
        super().__init__(*args, **kwargs)
        self.use_cpu_amp = False  # 4.57's own autocast
        self.__model_dtype = self.__model_dtype or _dtype_of(self.model)  # training leaves fp32

    def fp32_model(self) -> contextlib.AbstractContextManager[None]:
        """As ``MixedPrecision.fp32_model``, for a callback that averages or copies the weights."""
        return contextlib.nullcontext() if self.__run is None else self.__run.fp32_model()

    def compute_loss_context_manager(self) -> contextlib.ExitStack:
        contexts: contextlib.ExitStack = super().compute_loss_context_manager()
        if self.__run is not None and self.__run.settings.policy.rounds_weights:
            contexts.push(_add_error_hint)
        return contexts

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        check_launch(self.accelerator)
        HostingAccelerator.take_over(self.accelerator)

    @_ClassOrInstanceMethod
    def get_optimizer_cls_and_kwargs(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """FusedAdam wherever the arguments ask for torch's AdamW."""
        kind, options = super().get_optimizer_cls_and_kwargs(*args, **kwargs)
        if kind is not torch.optim.AdamW:
            return kind, options
        options.pop("fused", None)
        return FusedAdam, {"weight_decay": _ADAMW_DECAY, **options}

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """With ``compact``, build it compact: fp32 moments may not fit in memory, even briefly."""
        given = self.optimizer_cls_and_kwargs
        if self.__is_compact and self.optimizer is None:
            kind, options = given or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            if kind is FusedAdam:
                self.optimizer_cls_and_kwargs = kind, {**options, "compact": True}
        try:
            return super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = given

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.__run is not None and "loss" in logs:
            logs["loss_scale"] = self.__run.settings.scaler.get_scale()
            logs["skipped_steps"] = self.__run.settings.skipped_steps()
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.__run is not None:
            return super().evaluation_loop(*args, **kwargs)
        with self.__undo:
            # It may leave a compiled model there, which `train` would take for a wrapped one.
            self.__undo.callback(setattr, self, "model_wrapped", self.model_wrapped)
            if not (self.args.fp16_full_eval or self.args.bf16_full_eval):
                self.__start_run(None)
            return super().evaluation_loop(*args, **kwargs)

    @contextlib.contextmanager
    def _in_precision(self) -> Iterator[Settings]:
        """For calls of the model outside the loops, even from a base class's ``__init__``."""
        if self.__run is not None:
            yield self.__run.settings
            return
        self.__model_dtype = self.__model_dtype or _dtype_of(self.model)
        with self.__undo:
            yield self.__start_run(None)

    def _inner_training_loop(self, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self.__undo:
            return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _wrap_model(
        self, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        """Start the run. Every version calls this after creating the optimizer, and before DDP."""
        if training and self.__run is None and self.optimizer is not None:
            self.__start_run(plain_optimizer(self.optimizer))
            # Evaluating leaves this mark, and Accelerate would then skip DDP and torch.compile.
            vars(uncompiled(self.model)).pop("_is_accelerate_prepared", None)
        return super()._wrap_model(model, training, *args, **kwargs)

    def __start_run(self, optimizer: torch.optim.Optimizer | None) -> Settings:
        # SetFit fills in the arguments after it has built its Trainer.
        dtype = self.__dtype or _dtype_named_by(self.args) or self.__model_dtype
        level = self.__opt_level or (self.__default_level.of(self.model) if dtype else "O0")
        settings = Settings(level, dtype or torch.float16, *self.__options)
        check_model(self.model, settings)
        if self.__is_compact and optimizer is not None:
            make_compact(optimizer)
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)  # another Trainer's
        drop_redundant_forward(self.model)  # it would hide the fused one
        if self._fuses:
            with warnings.catch_warnings():  # the user did not ask, and loses nothing
                warnings.filterwarnings("ignore", "halfstep found nothing to fuse")
                self._fuse_models()
        run = self.__run = HostedRun(self.model, settings, _THROUGH_THE_TRAINER, optimizer)
        run.note_given(self.__given)
        self.__given = {}
        self.__undo.callback(self.__end_run)
        self.__undo.enter_context(self._cast_other_models(settings))
        if optimizer is not None:
            self.accelerator.training = Training(run, optimizer, self.__shows_gradients())
        if settings.policy.dtype is not None:
            widen = _widen_unless_training if self.__reads_only_the_loss() else _widen_outputs
            self.__undo.enter_context(self.model.register_forward_hook(widen))
        return settings

    def _fuse_models(self) -> None:
        fuse(self.model)

    def _cast_other_models(self, settings: Settings) -> contextlib.AbstractContextManager[None]:
        """A context that lasts as long as the run."""
        return contextlib.nullcontext()

    def _has_own_training_step(self) -> bool:
        return type(self).training_step is not transformers.Trainer.training_step

    def __end_run(self) -> None:
        run, self.__run, self.accelerator.training = self.__run, None, None
        self.model_wrapped = self.model  # a DDP does not survive the change of dtype
        if run is not None:
            run.release()

    def __shows_gradients(self) -> bool:
        """Whether a user's code runs between backward and the step."""
        return self._has_own_training_step() or any(
            getattr(type(callback), event, None) is not getattr(transformers.TrainerCallback, event)
            for callback in self.callback_handler.callbacks
            for event in _SEE_GRADIENTS
        )

    def __reads_only_the_loss(self) -> bool:
        methods = ("compute_loss", "training_step")
        is_stock = all(getattr(type(self), m) is getattr(transformers.Trainer, m) for m in methods)
        return is_stock and self.compute_loss_func is None and self.label_smoother is None

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Clear the gradients. Every version calls this after the scheduler's step."""
        if self.accelerator.training is not None:
            self.accelerator.training.drop_stepped_gradients()
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        with self.__run.fp32_model(for_saving=True) if self.__run else contextlib.nullcontext():
            super()._save(*args, **kwargs)

    def _save_scaler(self, output_dir: str) -> None:
        if self.__run is not None and self.args.should_save:
            torch.save(self.__run.settings.state_dict(), Path(output_dir, LOSS_SCALE_FILE))

    def _load_scaler(self, checkpoint: str | None) -> None:
        for name in _SCALE_FILES if checkpoint else ():
            if self.__run is not None and (path := Path(checkpoint or "", name)).is_file():
                self.__run.settings.load_state_dict(torch.load(path, weights_only=True))
                return

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """On several CPU ranks, 4.57 would load onto "cpu:0", which torch.load refuses."""
        parts = {"optimizer.pt": self.optimizer, "scheduler.pt": self.lr_scheduler}
        paths = {Path(checkpoint or "", name): part for name, part in parts.items()}
        if (
            checkpoint
            and self.args.device == torch.device("cpu:0")
            and all(map(Path.is_file, paths))
        ):
            for path, part in paths.items():
                part.load_state_dict(torch.load(path, "cpu", weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.__run is None:
            self.__default_level.of(self.model)  # while it can still see the dtypes
            self.__given |= widen_to_resume(self.model)
        super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        self.__undo.close()
        super()._load_best_model()


class Trainer(TrainerMixin, transformers.Trainer):
    """``transformers.Trainer``, with the keywords of ``TrainerMixin``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """``transformers.Seq2SeqTrainer``, with the keywords of ``TrainerMixin``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


show_signature(Trainer, transformers.Trainer, TrainerMixin)
show_signature(Seq2SeqTrainer, transformers.Seq2SeqTrainer, TrainerMixin)


def _dtype_named_by(args: Any) -> torch.dtype | None:
    """The dtype that the arguments ask for. Only transformers 5 has ``mixed_precision``."""
    name = "fp16" if args.fp16 else "bf16" if args.bf16 else getattr(args, "mixed_precision", "")
    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(name)


def _dtype_of(model: nn.Module) -> torch.dtype | None:
    return next((param.dtype for param in model.parameters() if param.dtype in HALF_DTYPES), None)


def _add_error_hint(kind: object, error: BaseException | None, traceback: object) -> None:
    if error is not None:
        add_hint(error, _OUTSIDE_FORWARD)


def _widen_outputs(model: nn.Module, args: Any, outputs: Any) -> Any:
    """Upcast the outputs to fp32, as transformers' own mixed precision does."""
    return convert_to_fp32(outputs)


def _widen_unless_training(model: nn.Module, args: Any, outputs: Any) -> Any:
    """Upcast only in evaluation: in training, nothing reads the logits."""
    return outputs if model.training else convert_to_fp32(outputs)
