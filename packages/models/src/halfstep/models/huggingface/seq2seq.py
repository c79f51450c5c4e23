"""The forward of an encoder-decoder model with a head over its vocabulary.

Under its own loss in training, it skips the source's padding and the target's tokens after the last
label. The outputs that would show them are deferred.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.deferred_cache import wants_a_cache
from halfstep.models.huggingface.encoder import OPTIONS
from halfstep.models.huggingface.fusion import (
    Call,
    Fusion,
    can_defer,
    defined_beside,
    fusion_of,
    memo_of,
)
from halfstep.models.huggingface.guards import has_hooks, why_unknown_module
from halfstep.models.huggingface.lm_loss import check_head, loss_of_seq2seq
from halfstep.models.huggingface.padding import note_refusal
from halfstep.models.huggingface.planned_call import Memory, PlannedCall, padded
from halfstep.models.huggingface.seq2seq_stack import Seq2SeqStack
from halfstep.models.huggingface.trial_calls import seq2seq_calls
from halfstep.models.huggingface.vocabulary import VocabularyHead
from halfstep.models.layers.deferred import through_logits
from halfstep.models.layers.deferred_logits import deferred_logits
from halfstep.models.layers.parts import Cast, Scale
from halfstep.models.layers.plan import Reads
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.layers.stack import Encoded
from halfstep.models.ops.linear import Linear

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask")
_OF_DECODER = {f"decoder_{name}": name for name in _INPUTS}
_OTHERS = ("labels", "use_cache", "attention_mask")


class Seq2SeqRead(NamedTuple):
    head: VocabularyHead
    refusal: str | None  # why the two stacks must be called as modules


class _Plans(NamedTuple):
    source: PlannedCall
    target: PlannedCall
    labels: Tensor | None
    wants_cache: bool


def _shift_after_start(model: Any, labels: Tensor) -> Any:
    tokens = model.config.pad_token_id, model.config.decoder_start_token_id
    return defined_beside(model, "shift_tokens_right")(labels, *tokens)


@dataclasses.dataclass(frozen=True)
class Seq2SeqLm(Fusion[Seq2SeqRead]):
    """How to run a model that generates text from a source. Its loss is a plain mean.

    Args:
        scale: from the model, to the factor on its decoder's output.
        shift: from the model and its labels, to the decoder's input, as its forward makes it.
        inputs: the arguments that go to the encoder.
        head: the name of the linear layer that gives the logits.
        caches_with_labels: whether a call with labels may still return a cache.
        fuses_loss_alone: whether the loss stays fused when the layers cannot be.
    """

    scale: Callable[[Any], float] = lambda model: 1.0
    shift: Callable[[Any, Tensor], Any] = _shift_after_start
    inputs: tuple[str, ...] = _INPUTS
    head: str = "lm_head"
    caches_with_labels: bool = False
    fuses_loss_alone: bool = False

    gain = "linear cross-entropy"

    def check_labels(self, module: Any, labels: Tensor) -> None:
        if type(labels) is not Tensor or labels.dim() != 2 or not labels.numel():
            raise CannotFuse("the labels are not one index for each token")

    def augmented(self, module: Any, source: PlannedCall, arguments: Arguments) -> PlannedCall:
        """The encoder's call, after whatever the model does to its input."""
        return source

    def read(self, module: Any) -> Seq2SeqRead:
        head = check_head(module, getattr(module, self.head), self.head)
        biases = [] if head.bias is None else [head.bias]
        if (added := getattr(module, "final_logits_bias", None)) is not None:
            if biases or added.requires_grad or added.shape != (1, len(head.weight)):
                raise CannotFuse("its final_logits_bias has been changed")
            added = added[0]
        transform = [] if (scale := self.scale(module)) == 1 else [Scale(scale)]
        vocabulary = VocabularyHead(transform, Linear([head.weight], biases), added)
        return Seq2SeqRead(vocabulary, _why_called(module))

    def watched(self, module: Any) -> list[Any]:
        return [
            getattr(module, self.head),
            *_bypassed(module).values(),
        ]  # a stack watches its parts

    def trial_inputs(self, module: Any) -> Iterator[dict[str, Any]]:
        return seq2seq_calls(module)

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        try:
            if not call.arguments.keys() <= {*self.inputs, *_OF_DECODER, *OPTIONS, *_OTHERS}:
                raise CannotFuse("the call has a cache or other arguments")
            head, refusal = self.recall(module)
            if refusal:
                raise CannotFuse(refusal)
            plans = self._plan(module, call)
        except CannotFuse as reason:
            note_refusal(module, reason)
            raise
        memo_of(module).refusal = None
        return functools.partial(self._output, module, head, plans, call.arguments)

    def fallback(self, module: Any, call: Call) -> Any:
        if self.fuses_loss_alone and "labels" in call.arguments:
            try:
                self.recall(module)
                compute = loss_of_seq2seq(module, call, self.shift)
            except CannotFuse:
                pass
            else:
                return compute()
        return super().fallback(module, call)

    def describe(self, module: Any) -> str:
        try:
            if refusal := self.recall(module).refusal:
                raise CannotFuse(refusal)
            encoder, decoder = _stacks(module)
            _fusion(decoder).recall(decoder)
            padding = _fusion(encoder).describe(encoder, Reads(padding_later=True))
        except CannotFuse as reason:
            if not self.fuses_loss_alone:
                raise
            self.recall(module)
            return f"computes padding, because {reason}"
        if refusal := memo_of(module).refusal:
            return f"{padding}; but its last call ran transformers' own forward, because {refusal}"
        return padding

    def _plan(self, module: Any, call: Call) -> _Plans:
        arguments, (encoder, decoder) = call.arguments, _stacks(module)
        labels, defers = arguments.get("labels"), can_defer(module)
        options = {name: arguments[name] for name in OPTIONS & arguments.keys()}
        given = {name: arguments[name] for name in self.inputs if name in arguments} | options
        target = {own: arguments[name] for name, own in _OF_DECODER.items() if name in arguments}
        if labels is not None:
            self.check_labels(module, labels)
            if not target.keys() & _INPUTS[:2]:
                with outside_modes():
                    target["input_ids"] = self.shift(module, labels)
        # T5's stacks have copies of the configuration. Releases differ on which one decides.
        config = module.config if _names_return_dict(call.forward) else decoder.config
        wants_cache = labels is None or self.caches_with_labels
        wants_cache = wants_cache and wants_a_cache(decoder, config, arguments)
        skips = defers and labels is not None
        reads = Reads(tokens=not skips, labels=labels, padding_later=skips)
        of_target = _fusion(decoder).plan_call(decoder, target | options, reads, wants_cache)
        reads = Reads(tokens=True, padding_later=defers)
        of_source = _fusion(encoder).plan_call(encoder, given, reads)
        packings = of_source.packing, of_target.packing
        if len({(each.shape[0], each.device) for each in packings}) > 1:
            raise CannotFuse("the source and the target are not of one batch")
        return _Plans(of_source, of_target, labels, wants_cache)

    def _output(
        self, module: Any, head: VocabularyHead, plans: _Plans, arguments: Arguments
    ) -> Any:
        source, target, labels, wants_cache = plans
        encoded, source_states = self.augmented(module, source, arguments).run()
        defers = labels is not None and can_defer(module)
        with outside_modes():
            last = source_states[-1] if source_states else _padded(source, encoded)
            # The caller may edit ``last`` in place, and then read what is deferred.
            is_needed = wants_cache or (defers and not encoded.is_partial)
            unedited = last.clone() if is_needed else last
            memory = _memory(encoded, last if encoded.is_partial else unedited)
        decoded, target_states = target.run(keeps_unread=defers, memory=memory)
        with outside_modes():
            loss, logits = head(decoded, labels, defers)
        cache = _fusion(target.module).cache(target, decoded, unedited) if wants_cache else None
        fields = loss, logits, cache, target_states, None, None, last, source_states
        output = defined_beside(module, "Seq2SeqLMOutput")(*fields)
        is_dict = arguments.get("return_dict", module.config.return_dict)
        return output if is_dict else output.to_tuple()


def _padded(planned: PlannedCall, encoded: Encoded) -> Tensor:
    """The encoder's output. If it has skipped padding that may be read, it is deferred."""
    if not encoded.is_partial:
        return padded(encoded.read, planned.packing, encoded.dtype)
    shape = *planned.packing.shape, encoded.read.shape[1]
    return deferred_logits(encoded, encoded.read, [], [Cast(encoded.dtype)], shape, encoded.dtype)


def _memory(encoded: Encoded, last: Tensor) -> Memory:
    """The rows of ``last``, the encoder's padded output, whose hooks must see their gradient."""
    packing = encoded.batch.packing
    if not encoded.is_partial:
        return Memory(packing.from_batch.take(last.flatten(0, 1)), packing)
    shape, dtype = last.shape, last.dtype

    def redo(read: Tensor) -> tuple[Tensor, Tensor]:
        padded = packing.read_from_batch.put_back(read.to(dtype)).view(shape)
        return packing.from_batch.take(padded.flatten(0, 1)).to(read.dtype), padded

    return Memory(through_logits(encoded.packed, last, redo, encoded.read), packing)


@functools.cache
def _names_return_dict(forward: Callable[..., Any]) -> bool:
    return "return_dict" in inspect.signature(forward).parameters


def _stacks(module: Any) -> tuple[Any, Any]:
    inner = getattr(module, "model", module)
    return inner.encoder, inner.decoder


def _fusion(stack: Any) -> Seq2SeqStack:
    """``_why_called`` has checked its class."""
    return fusion_of(stack)  # type: ignore[return-value]


def _bypassed(module: Any) -> dict[str, Any]:
    """The modules whose calls the fused forward leaves out."""
    stacks = dict(zip(("its encoder", "its decoder"), _stacks(module), strict=True))
    return {"its model": module.model, **stacks} if hasattr(module, "model") else stacks


def _why_called(module: Any) -> str | None:
    for name, each in _bypassed(module).items():
        if reason := why_unknown_module(each) or (has_hooks(each) and "it has a hook"):
            return f"{name}: {reason}"
    for stack, is_decoder in zip(_stacks(module), (False, True), strict=True):
        fusion = fusion_of(stack)
        if not isinstance(fusion, Seq2SeqStack) or fusion.is_decoder(stack) != is_decoder:
            return f"its {type(stack).__name__} is not fused"
    return None
