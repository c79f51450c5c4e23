"""The fused forward of either half of an encoder-decoder model."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.call_checks import checked_shape
from halfstep.models.huggingface.deferred_cache import deferred_cache, wants_a_cache
from halfstep.models.huggingface.encoder import OPTIONS, Encoder, EncoderRead
from halfstep.models.huggingface.fusion import Call, can_defer, defined_beside
from halfstep.models.huggingface.modules import rate_of
from halfstep.models.huggingface.padding import masks_padding, note_refusal
from halfstep.models.huggingface.planned_call import Memory, PlannedCall, padded
from halfstep.models.huggingface.trial_calls import stack_calls
from halfstep.models.layers.plan import Reads, plan
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.layers.stack import Encoded

_OWN = {"input_ids", "inputs_embeds", "attention_mask", "use_cache", *OPTIONS}


@dataclasses.dataclass(frozen=True)
class Seq2SeqStack(Encoder):
    """An encoder, or a decoder if its layers have cross-attention.

    Args:
        head_size: from the model, to the features of each head of a decoder.
        masks_source: whether a decoder takes ``encoder_attention_mask``.
    """

    head_size: Callable[[Any], int] | None = None
    masks_source: bool = True

    def check_role(self, config: Any) -> None:
        if getattr(config, "is_causal", None) is not None:
            raise CannotFuse("is_causal in its configuration changes its masks")

    def read(self, module: Any) -> EncoderRead:
        if vars(module).get("model_parallel"):
            raise CannotFuse("the model is spread over several devices")
        return super().read(module)

    def trial_inputs(self, module: Any) -> Iterator[dict[str, Any]]:
        return stack_calls(module, self.is_decoder(module), self.masks_source)

    def is_decoder(self, module: Any) -> bool:
        return bool(getattr(module, "is_decoder", type(module).__name__.endswith("Decoder")))

    def check_call(
        self, module: Any, arguments: Arguments, labels: Tensor | None
    ) -> tuple[tuple[int, int], torch.device]:
        shape, device = checked_shape(arguments, labels)
        mask = arguments.get("attention_mask")
        # Releases and kinds of attention differ on a query that sees no key.
        if self.is_decoder(module) and mask is not None and not mask[:, 0].all():
            raise CannotFuse("the decoder's mask hides a sequence's first token")
        return shape, device

    def plan_call(
        self, module: Any, arguments: Arguments, reads: Reads, wants_cache: bool = False
    ) -> PlannedCall:
        """As ``plan``, with LayerDrop, and with every layer kept for a cache."""
        if wants_cache and not can_defer(module):
            raise CannotFuse("a cache is wanted")
        # With keep_padding=False only a mask's padding may be zeros, if there is a mask.
        is_told = masks_padding(module) and "attention_mask" in arguments
        planned = self.plan(module, arguments, reads, self.is_decoder(module) and not is_told)
        layerdrop = rate_of(module, "layerdrop") if hasattr(module, "layerdrop") else 0.0
        if layerdrop and planned.wants_hidden_states:
            raise CannotFuse("hidden states are wanted under LayerDrop")
        defers = planned.defers_padding or wants_cache
        return planned._replace(layerdrop=layerdrop, defers_padding=defers)

    def cache(self, planned: PlannedCall, encoded: Encoded, source: Tensor) -> Any:
        assert self.head_size is not None
        with outside_modes():
            return deferred_cache(planned, encoded, source, self.head_size(planned.module))

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        arguments, source = dict(call.arguments), None
        try:
            if is_decoder := self.is_decoder(module):
                states = arguments.pop("encoder_hidden_states", None)
                mask = arguments.pop("encoder_attention_mask", None) if self.masks_source else None
            self.check_names(arguments)
            wants_cache = wants_a_cache(module, module.config, arguments) if is_decoder else False
            if arguments.get("use_cache") and not is_decoder:
                raise CannotFuse("an encoder has no cache")
            planned = self.plan_call(module, arguments, Reads(tokens=True), wants_cache)
            if is_decoder:
                source = states, _plan_source(states, mask, planned)
        except CannotFuse as reason:
            note_refusal(module, reason)
            raise
        return functools.partial(self._run, planned, source, wants_cache)

    def check_names(self, arguments: Arguments) -> None:
        """It comes first, since ``generate`` is refused at every token."""
        if not arguments.keys() <= _OWN:
            raise CannotFuse("the call has a cache or other arguments")

    def _run(self, planned: PlannedCall, source: Any, wants_cache: bool) -> Any:
        module, memory, name = planned.module, None, self.output
        if source:
            states, packing = source
            memory = Memory(packing.from_batch.take(states.flatten(0, 1)), packing)
            name = "BaseModelOutputWithPastAndCrossAttentions"
        encoded, hidden = planned.run(memory=memory)
        last = hidden[-1] if hidden else padded(encoded.read, planned.packing, encoded.dtype)
        cache = [self.cache(planned, encoded, source[0])] if wants_cache else []
        output = defined_beside(module, name)(last, *cache, hidden_states=hidden)
        is_dict = planned.arguments.get("return_dict", module.config.return_dict)
        return output if is_dict else output.to_tuple()


def _plan_source(states: Any, mask: Any, planned: PlannedCall) -> Any:
    """The packing of an encoder's padded output, with its real tokens alone."""
    if type(states) not in ORDINARY_TYPES:
        raise CannotFuse("the call has no plain output of an encoder")
    with outside_modes():
        shape, device = checked_shape({"inputs_embeds": states, "attention_mask": mask}, None)
        if shape[0] != planned.packing.shape[0] or device != planned.packing.device:
            raise CannotFuse("the encoder's output is of another batch")
        return plan(mask, Reads(tokens=True), shape, device, 1)
