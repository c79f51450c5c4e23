"""The two trainers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import trl
from torch import nn
from trl.trainer.callbacks import SyncRefModelCallback

from halfstep.amp.hosted import Settings
from halfstep.core.torch_private import uncompiled
from halfstep.integrations._signature import show_signature
from halfstep.integrations.transformers import TrainerMixin
from halfstep.integrations.trl._head import replace_head, stock_head_in_its_precision
from halfstep.integrations.trl._reference import Reference, SyncInFp32, widened_originals
from halfstep.models import fuse, report
from halfstep.xentropy.token_scores import Weighting

_REFERENCE_WEIGHTS = "reference_model.pt"
_MUST_ROUND_ALIKE = "DPO's policy and reference must round alike, and one of them needs those"
# For each of SFT's loss types: a token's weight in the loss, from its log-probability.
_WEIGHTINGS: dict[str, Weighting] = {"nll": torch.ones_like, "dft": torch.exp}


class SFTTrainer(TrainerMixin, trl.SFTTrainer):  # type: ignore[misc]
    """``trl.SFTTrainer``, with the keywords of ``TrainerMixin``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _drop_earlier_autocast(*args, *kwargs.values())
        super().__init__(*args, **kwargs)

    def _fuse_models(self) -> None:
        is_stock = type(self).compute_loss is trl.SFTTrainer.compute_loss
        weighting = _WEIGHTINGS.get(self.args.loss_type) if is_stock else None
        replace_head(_under_adapters(fuse(uncompiled(self.model))), weighting)

    def _cast_other_models(self, settings: Settings) -> contextlib.AbstractContextManager[None]:
        return stock_head_in_its_precision(_under_adapters(self.model))

    def _has_own_training_step(self) -> bool:
        return type(self).training_step is not trl.SFTTrainer.training_step


class DPOTrainer(TrainerMixin, trl.DPOTrainer):  # type: ignore[misc]
    """``trl.DPOTrainer``, with the keywords of ``TrainerMixin``.

    The reference model is fused too, and computes in the policy's precision.
    """

    _precompute_model_hash: str | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _drop_earlier_autocast(*args, *kwargs.values())
        self.__known_reference: Reference | None = None
        super().__init__(*args, **kwargs)
        self.__reference()
        for callback in self.callback_handler.callbacks:
            if type(callback) is SyncRefModelCallback:
                callback.__class__, callback.in_fp32 = SyncInFp32, self.__both_in_fp32

    def __reference(self) -> Reference | None:
        if self.ref_model is None:
            return None
        model = uncompiled(self.ref_model)
        if self.__known_reference is None or self.__known_reference.model is not model:
            self.__known_reference = Reference(model, self.model)
        return self.__known_reference

    def _fuse_models(self) -> None:
        """If one of the two must run transformers' layers, both do."""
        models = [_under_adapters(fuse(each)) for each in self.__models()]
        is_fused = {"" in report(each.base_model).fused for each in models}
        would_differ = len(is_fused) > 1 or self.aux_loss_enabled  # only the policy has that loss
        for model in models:
            replace_head(model, refusal=_MUST_ROUND_ALIKE if would_differ else None)

    @contextlib.contextmanager
    def _cast_other_models(self, settings: Settings) -> Iterator[None]:
        reference = self.__reference()
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                reference.cast(settings) if reference else widened_originals(self.model)
            )
            for model in self.__models():
                stack.enter_context(stock_head_in_its_precision(_under_adapters(model)))
            yield

    def __models(self) -> list[nn.Module]:
        return [uncompiled(each) for each in (self.model, self.ref_model) if each is not None]

    def _has_own_training_step(self) -> bool:
        return type(self).training_step is not trl.DPOTrainer.training_step

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL calls this before training, and caches the values under the hash of the weights."""
        of_weights = self._precompute_model_hash
        with self._in_precision() as settings:
            rounding = settings.opt_level, settings.policy.dtype, settings.policy.keep_fp32
            self._precompute_model_hash = f"{of_weights} halfstep {rounding} {self._fuses}"
            try:
                return super()._precompute_ref_logps(*args, **kwargs)
            finally:
                self._precompute_model_hash = of_weights

    @contextlib.contextmanager
    def __both_in_fp32(self) -> Iterator[None]:
        reference = self.__reference()
        with self.fp32_model(), reference.fp32_model() if reference else contextlib.nullcontext():
            yield

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """A reference that follows the policy is part of the run's state. TRL does not save it."""
        super()._save_optimizer_and_scheduler(output_dir)
        reference = self.__reference()
        if reference and self.args.sync_ref_model and self.args.should_save:
            with reference.fp32_model():
                torch.save(reference.model.state_dict(), Path(output_dir, _REFERENCE_WEIGHTS))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        reference, path = self.__reference(), Path(checkpoint or "", _REFERENCE_WEIGHTS)
        if checkpoint and reference and self.args.sync_ref_model and path.is_file():
            with reference.fp32_model():
                reference.model.load_state_dict(torch.load(path, "cpu", weights_only=True))


def _under_adapters(model: Any) -> Any:
    """The language model that TRL has given its head."""
    model = uncompiled(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _drop_earlier_autocast(*arguments: Any) -> None:
    """Undo a stock trainer's wrapping now. Later, Accelerate would take TRL's head off with it."""
    for model in arguments:
        if isinstance(model, nn.Module) and "_original_forward" in vars(model):
            model.forward = vars(model).pop("_original_forward")


show_signature(SFTTrainer, trl.SFTTrainer, TrainerMixin)
show_signature(DPOTrainer, trl.DPOTrainer, TrainerMixin)
