"""A decoder's sequence classifier, or reward model, which reads each sequence's last token."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from halfstep.core.amp_modes import outside_modes
from halfstep.models.huggingface.call_checks import checked_shape
from halfstep.models.huggingface.fusion import Call
from halfstep.models.huggingface.heads import Head, Rows, encoder_of, run_head
from halfstep.models.huggingface.known_code import is_from_transformers
from halfstep.models.huggingface.trial_calls import decoder_calls
from halfstep.models.layers.plan import IGNORED, Reads
from halfstep.models.layers.refusal import CannotFuse


@dataclasses.dataclass(frozen=True)
class LastToken(Head):
    """That is the last one that is not the configuration's pad token, whatever the mask says."""

    rows: Rows = Rows.LABELLED

    def outside(self, module: Any) -> list[Any]:
        return [module.loss_function]

    def read(self, module: Any) -> Any:
        read = super().read(module)
        if not is_from_transformers(module.loss_function):  # it is given every token's logits
            raise CannotFuse("the model has a loss_function of its own")
        if read.is_watched or not read.is_encoder_known:
            raise CannotFuse("a hook or other code may read any token")
        return read

    def trial_inputs(self, module: Any) -> Iterator[dict[str, Any]]:
        return decoder_calls(module)

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        self.recall(module)
        ids, pad = call.arguments.get("input_ids"), module.config.pad_token_id
        with outside_modes():
            shape, device = checked_shape(call.arguments, None)
            columns = torch.arange(shape[1], device=device).expand(shape)
            is_token = True if ids is None or pad is None else ids != pad
            is_other = columns != (columns * is_token).argmax(1, keepdim=True)
            reads = Reads(labels=is_other * IGNORED)
        return lambda: run_head(module, call, reads)[0]

    def describe(self, module: Any) -> str:
        self.recall(module)
        padding = encoder_of(module).describe(module.base_model, Reads())
        return f"runs the last layer on the last token only; {padding}"
