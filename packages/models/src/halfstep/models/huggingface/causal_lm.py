"""The forward of a decoder with a head over its vocabulary, when it is given labels.

In training it skips the padding, the tokens after each sequence's last label, and in the last layer
those with no label. The logits and the cache, which would show them, are deferred.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from halfstep.core.amp_modes import outside_modes
from halfstep.models.huggingface.decoder import Decoder
from halfstep.models.huggingface.encoder import reading
from halfstep.models.huggingface.fusion import (
    Call,
    Fusion,
    can_defer,
    defined_beside,
    fusion_of,
    memo_of,
)
from halfstep.models.huggingface.guards import check_known, has_hooks, walk, why_unknown_module
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.lm_loss import (
    causal_targets,
    check_head,
    loss_of_causal_lm,
    split_labels,
)
from halfstep.models.huggingface.losses import CAUSAL, check_loss, loss_functions, per_item
from halfstep.models.huggingface.modules import active_copy
from halfstep.models.huggingface.padding import note_refusal
from halfstep.models.huggingface.planned_call import PlannedCall
from halfstep.models.huggingface.trial_calls import decoder_calls
from halfstep.models.huggingface.vocabulary import VocabularyHead
from halfstep.models.layers.plan import EVERYTHING, IGNORED, Reads
from halfstep.models.layers.refusal import CannotFuse


class CausalLmRead(NamedTuple):
    head: VocabularyHead
    refusal: str | None  # why the decoder must be called as a module


@dataclasses.dataclass(frozen=True)
class CausalLm(Fusion[CausalLmRead]):
    """Its loss is ``loss_function``, and each position predicts the next.

    Args:
        output: the name of the class that it returns.
    """

    output: str = "CausalLMOutputWithPast"

    gain = "linear cross-entropy"

    def read(self, module: Any) -> CausalLmRead:
        if getattr(module.config, "final_logit_softcapping", None) is not None:
            raise CannotFuse("its logits are capped")
        check_known("lm_head", module.lm_head, no_hooks=True)
        head = active_copy(module.lm_head)
        if type(head) is nn.Linear:
            check_head(module, head)
        check_loss(module, CAUSAL, features(head))
        decoder = _decoder(module)
        refusal = why_unknown_module(decoder) or ("it has a hook" if has_hooks(decoder) else None)
        if not isinstance(fusion_of(decoder), Decoder):
            refusal = "it is not fused"
        return CausalLmRead(VocabularyHead([], linear(head)), refusal and f"its decoder: {refusal}")

    def watched(self, module: Any) -> list[Any]:
        heads = [child for name, child in module.named_children() if name == "lm_head"]
        return [*walk(*heads), _decoder(module)]  # which watches its own parts

    def outside(self, module: Any) -> list[Any]:
        return loss_functions(module)

    def trial_inputs(self, module: Any) -> Iterator[dict[str, Any]]:
        return decoder_calls(module)

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        labels, arguments = split_labels(call)[1], dict(call.arguments)
        del arguments["labels"]
        try:
            head, refusal = self.recall(module)
            if refusal:
                raise CannotFuse(refusal)
            kept = arguments.pop("logits_to_keep", 0)
            if type(kept) is not int or kept or arguments.get("ignore_index", IGNORED) != IGNORED:
                raise CannotFuse("the call has logits_to_keep or ignore_index")
            if labels.dim() != 2:
                raise CannotFuse("the labels are not one index for each token")
            with outside_modes():
                targets, defers = causal_targets(arguments, labels), can_defer(module)
            reads = Reads(tokens=not defers, labels=targets, padding_later=defers)
            planned = _fusion(module).plan_call(_decoder(module), arguments, reads)
        except CannotFuse as reason:
            note_refusal(module, reason)
            raise
        memo_of(module).refusal = None
        return functools.partial(self._output, module, head, planned, targets)

    def fallback(self, module: Any, call: Call) -> Any:
        """transformers' own forward, whose decoder and loss may each still be fused."""
        if isinstance(fusion_of(_decoder(module)), Decoder):  # GPT-2 may drop cu_seq_lens_q
            call = _fusion(module).kept_apart(_decoder(module), call)
        if "labels" not in call.arguments:
            return super().fallback(module, call)
        try:
            compute = self._with_fused_loss(module, call)
        except CannotFuse:
            compute = functools.partial(super().fallback, module, call)
        with reading(_decoder(module), EVERYTHING):
            return compute()

    def _with_fused_loss(self, module: Any, call: Call) -> Callable[[], Any]:
        self.recall(module)
        check_head(module, module.lm_head)  # whose call is replaced, so it may have no wrapper
        name = "output_router_logits"
        if call.arguments.get(name, vars(module.config).get(name)):
            raise CannotFuse("its loss has a second term")
        return loss_of_causal_lm(module, call)

    def describe(self, module: Any) -> str:
        refusal = self.recall(module).refusal
        try:
            if refusal:
                raise CannotFuse(refusal)
            padding = _fusion(module).describe(_decoder(module), Reads(padding_later=True))
        except CannotFuse as reason:
            return f"computes padding, because {reason}"
        if refusal := memo_of(module).refusal:
            return f"{padding}; but its last call ran transformers' own forward, because {refusal}"
        return padding

    def _output(
        self, module: Any, head: VocabularyHead, planned: PlannedCall, targets: Tensor
    ) -> Any:
        defers, items = can_defer(module), planned.arguments.get("num_items_in_batch")
        encoded, states = planned.run(keeps_unread=defers)
        with outside_modes():
            loss, logits = head(encoded, targets, defers, "mean" if items is None else "sum")
        if loss is not None and items is not None:
            loss = per_item(loss, items)
        kind = defined_beside(module, self.output)
        cache = _fusion(module).cache(planned, encoded)
        name = "cache" if "cache" in kind.__dataclass_fields__ else "past_key_values"
        output = kind(loss=loss, logits=logits, hidden_states=states, **{name: cache})
        is_dict = planned.arguments.get("return_dict", module.config.return_dict)
        return output if is_dict else output.to_tuple()


def _decoder(module: Any) -> Any:
    """In transformers 4, Gemma's ``base_model`` is the whole model."""
    return module.transformer if hasattr(module, "transformer") else module.model


def _fusion(module: Any) -> Decoder:
    """``read`` has checked its class."""
    return fusion_of(_decoder(module))  # type: ignore[return-value]
