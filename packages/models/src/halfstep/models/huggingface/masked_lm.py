"""The forward of a masked language model, whose head is a large part of its work.

In training it runs the last layer and the head on the labelled tokens alone, and defers the logits.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch.nn.functional as F
from torch import nn

from halfstep.models.huggingface.fusion import Call, Fusion, can_defer, defined_beside
from halfstep.models.huggingface.guards import check_known, class_name_of, walk
from halfstep.models.huggingface.heads import Head, Rows, encoder_of, run_head
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.losses import MASKED, check_loss, loss_functions, per_item
from halfstep.models.huggingface.planned_call import PlannedCall, padded
from halfstep.models.huggingface.vocabulary import VocabularyHead
from halfstep.models.layers.plan import EVERYTHING, IGNORED, Reads
from halfstep.models.layers.refusal import CannotFuse

_LOSS_SETTINGS = attrgetter("weight", "ignore_index", "reduction", "label_smoothing")
_AS_A_TAGGER = Head(Rows.LABELLED)


@dataclasses.dataclass(frozen=True)
class MaskedLm(Fusion[VocabularyHead]):
    """How to run a masked language model.

    Args:
        read_transform: from the model, to the parts between its encoder and its decoder.
        decoder: the path of the linear layer that gives the logits.
        next_sentence: the path of BERT's second head.
        has_loss_function: whether its loss is ``loss_function``, rather than a plain mean.
    """

    read_transform: Callable[[Any], Sequence[Any]]
    decoder: str
    next_sentence: str | None = None
    has_loss_function: bool = False

    def read(self, module: Any) -> VocabularyHead:
        head, encoder = _AS_A_TAGGER.read(module), module.base_model
        if not head.is_encoder_known:
            raise CannotFuse("its encoder has a forward of its own")
        others = {name: child for name, child in module.named_children() if child is not encoder}
        if getattr(encoder, "pooler", None) is not None:
            others["pooler"] = encoder.pooler
            if not class_name_of(encoder.pooler).endswith("Pooler"):
                raise CannotFuse("its pooler has been replaced")
        for name, child in others.items():
            check_known(name, child, no_hooks=True)
        if head.is_watched:
            raise CannotFuse("its encoder has a hook")
        loss = getattr(module, "mlm_loss_fct", nn.CrossEntropyLoss)  # DistilBERT keeps its loss
        if loss is not nn.CrossEntropyLoss and not _is_plain_loss(loss):
            raise CannotFuse("its loss has been changed")
        return self.read_head(module)

    def read_head(self, module: Any) -> VocabularyHead:
        transform, decoder = self.read_transform(module), attrgetter(self.decoder)(module)
        if self.has_loss_function:
            check_loss(module, MASKED, features(decoder))
        return VocabularyHead(transform, linear(decoder))

    def watched(self, module: Any) -> list[Any]:
        pooler = getattr(module.base_model, "pooler", None)
        return _AS_A_TAGGER.watched(module) + ([] if pooler is None else walk(pooler))

    def outside(self, module: Any) -> list[Any]:
        return loss_functions(module) if self.has_loss_function else []

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        arguments = dict(call.arguments)
        labels = arguments.pop("labels", None)
        order = arguments.pop("next_sentence_label", None) if self.next_sentence else None
        if self.next_sentence and order is None:
            labels = None  # transformers computes a loss only if it is given both
        defers = labels is not None and can_defer(module)
        reads = Reads(tokens=not defers, labels=labels, padding_later=defers)
        read = self.recall(module)
        planned = encoder_of(module).plan(module.base_model, arguments, reads)
        return functools.partial(self._output, module, read, planned, labels, order, defers)

    def fallback(self, module: Any, call: Call) -> Any:
        """transformers' own head and loss, on an encoder that may still be fused."""
        try:
            _AS_A_TAGGER.read(module)
        except CannotFuse:
            return run_head(module, call, EVERYTHING)[0]
        return run_head(module, call, Reads(tokens=True, labels=call.arguments.get("labels")))[0]

    def describe(self, module: Any) -> str:
        self.recall(module)
        padding = encoder_of(module).describe(module.base_model, Reads(padding_later=True))
        return f"predicts only labelled tokens, by linear cross-entropy; {padding}"

    def _output(
        self,
        module: Any,
        read: VocabularyHead,
        planned: PlannedCall,
        labels: Any,
        order: Any,
        defers: bool,
    ) -> Any:
        encoded, states = planned.run(keeps_unread=defers)
        items = planned.arguments.get("num_items_in_batch") if self.has_loss_function else None
        loss, logits = read(encoded, labels, defers, "mean" if items is None else "sum")
        if loss is not None and items is not None:
            loss = per_item(loss, items)

        if self.next_sentence:
            pooled = module.base_model.pooler(padded(encoded.read, planned.packing))
            order_logits = attrgetter(self.next_sentence)(module)(pooled)
            if loss is not None:
                loss = loss + F.cross_entropy(order_logits.view(-1, 2), order.view(-1))
            kind = defined_beside(module, "BertForPreTrainingOutput")
            output = kind(loss, logits, order_logits, states)
        else:
            output = defined_beside(module, "MaskedLMOutput")(loss, logits, states)
        is_dict = planned.arguments.get("return_dict", module.config.return_dict)
        return output if is_dict else output.to_tuple()


def _is_plain_loss(loss: Any) -> bool:
    weight, *others = _LOSS_SETTINGS(loss) if type(loss) is nn.CrossEntropyLoss else (loss,)
    return weight is None and others == [IGNORED, "mean", 0]
