"""The two trainers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
from sentence_transformers import cross_encoder
from torch import nn

from halfstep.integrations._signature import show_signature
from halfstep.integrations.sentence_transformers._columns import (
    columns_in_one_pass,
    works_text_by_text,
)
from halfstep.integrations.sentence_transformers._losses import (
    embedders_in,
    load_own_weights,
    own_weights,
    stock_chain,
)
from halfstep.integrations.transformers import LOSS_SCALE_FILE, TrainerMixin
from halfstep.models import fuse
from halfstep.models.sentence_transformers.embedder import reading_only_pooled, skips_padding

_LOSS_WEIGHTS = "loss_weights.pt"
# Between them, these are all that see the model's outputs besides the loss.
_SEE_OUTPUTS = ("training_step", "prediction_step", "compute_loss", "collect_features")


class _LossMixin(TrainerMixin):
    """Checkpoints the losses' own weights, which the stock trainers train but do not save."""

    def _losses(self) -> dict[str, nn.Module]:
        return self.loss if isinstance(self.loss, dict) else {"loss": self.loss}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        # Only a checkpoint is an internal call that names its folder.
        if _internal_call and output_dir and self.args.should_save:
            weights = own_weights(self._losses(), self.model)
            if values := {name: each.detach() for name, each in weights.items()}:
                torch.save(values, Path(output_dir, _LOSS_WEIGHTS))

    def _checkpoint_push_skip_names(self, checkpoint_folder: str) -> set[str]:
        """The state of a run does not belong in a model's repository on the Hub."""
        return {
            *super()._checkpoint_push_skip_names(checkpoint_folder),
            _LOSS_WEIGHTS,
            LOSS_SCALE_FILE,
        }

    def _load_from_checkpoint(self, checkpoint_path: str) -> None:
        if (path := Path(checkpoint_path, _LOSS_WEIGHTS)).is_file():
            load_own_weights(own_weights(self._losses(), self.model), path)
        super()._load_from_checkpoint(checkpoint_path)


class SentenceTransformerTrainer(_LossMixin, sentence_transformers.SentenceTransformerTrainer):  # type: ignore[misc]
    """sentence-transformers' trainer for embedders, with the keywords of ``TrainerMixin``.

    It also fuses the models that a loss holds, such as GIST's guide.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__joins_columns = False
        super().__init__(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self.__skipping_padding(inputs):  # around backward too, where a cached loss embeds
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self.__skipping_padding(inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _fuse_models(self) -> None:
        held = (each for loss in self._losses().values() for each in embedders_in(loss))
        for model in dict.fromkeys([self.model, *held]):
            fuse(model)
        can_join = skips_padding(self.model) and works_text_by_text(self.model)
        self.__joins_columns = can_join and not self.args.torch_compile

    def _has_own_training_step(self) -> bool:
        return self.__overrides("training_step")

    def __overrides(self, name: str) -> bool:
        method = getattr(self, name)
        return getattr(method, "__func__", None) is not _OUR_METHODS[name]

    @contextlib.contextmanager
    def __skipping_padding(self, inputs: Any) -> Iterator[None]:
        """If only stock code sees this batch's outputs, tell the models that it pools them."""
        loss: Any = self.loss
        if isinstance(loss, dict):
            loss = loss.get(inputs.get("dataset_name"))
        is_stock = not any(map(self.__overrides, _SEE_OUTPUTS))
        with contextlib.ExitStack() as contexts:
            if is_stock and (chain := stock_chain(loss)):
                for model in dict.fromkeys([self.model, *embedders_in(loss)]):
                    contexts.enter_context(reading_only_pooled(model))
                if self.__joins_columns:
                    contexts.enter_context(columns_in_one_pass(chain[-1]))
            yield


class CrossEncoderTrainer(_LossMixin, cross_encoder.CrossEncoderTrainer):  # type: ignore[misc]
    """sentence-transformers' trainer for rerankers, with the keywords of ``TrainerMixin``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


_OUR_METHODS = {name: getattr(SentenceTransformerTrainer, name) for name in _SEE_OUTPUTS}

show_signature(
    SentenceTransformerTrainer, sentence_transformers.SentenceTransformerTrainer, TrainerMixin
)
show_signature(CrossEncoderTrainer, cross_encoder.CrossEncoderTrainer, TrainerMixin)
