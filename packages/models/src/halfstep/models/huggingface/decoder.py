"""The fused forward of a causal model with no head and no encoder, such as ``LlamaModel``."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.call_checks import check_positions, checked_shape
from halfstep.models.huggingface.deferred_cache import deferred_causal_cache, wants_a_cache
from halfstep.models.huggingface.documents import PACKED, STARTS, starts_of, with_documents
from halfstep.models.huggingface.encoder import OPTIONS, Encoder, EncoderRead, Request, request_for
from halfstep.models.huggingface.fusion import Call, can_defer, defined_beside
from halfstep.models.huggingface.guards import walk
from halfstep.models.huggingface.modules import attention_of
from halfstep.models.huggingface.padding import masks_padding, note_refusal
from halfstep.models.huggingface.planned_call import PlannedCall, padded
from halfstep.models.huggingface.trial_calls import decoder_calls
from halfstep.models.layers.plan import Reads
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.layers.stack import Encoded

_CACHES = {"cache", "past_key_values"}
_UNDERSTOOD = {
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "use_cache",
    "output_router_logits", STARTS, *PACKED, *OPTIONS,
    "shift_labels", "ignore_index",  # a language model passes on its loss's
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Decoder(Encoder):
    """How to run a family's decoder.

    Args:
        caches_in_training: from the model, to whether it may return a cache in that mode.
    """

    caches_in_training: Callable[[Any], bool] = lambda model: True

    def check_role(self, config: Any) -> None:
        is_causal = getattr(config, "is_causal", None) in (None, True)
        if not is_causal or getattr(config, "use_bidirectional_attention", False):
            raise CannotFuse("its attention is not causal")
        if getattr(config, "add_cross_attention", False):
            raise CannotFuse("it has cross-attention")

    def read(self, module: Any) -> EncoderRead:
        if vars(module).get("model_parallel"):
            raise CannotFuse("the model is spread over several devices")
        # A layer's window is found by its number, and transformers runs only this many.
        config, layers = module.config, module.get_submodule(self.layers)
        attentions = [each.attn if hasattr(each, "attn") else each.self_attn for each in layers]
        if [each.layer_idx for each in attentions] != [*range(config.num_hidden_layers)]:
            raise CannotFuse("its layers are not those of its configuration")
        read = super().read(module)
        if attention_of(config) == "eager" and read.averaging_window is None:
            return read._replace(averaging_window=(sys.maxsize, 0))
        return read

    def watched(self, module: Any) -> list[Any]:
        """Not the embeddings, which are called. Each start of checkpointing hooks them anew."""
        embeddings = module.get_input_embeddings()
        return walk(*(child for child in module.children() if child is not embeddings))

    def trial_inputs(self, module: Any) -> Iterator[dict[str, Any]]:
        return decoder_calls(module)

    def check_call(
        self, module: Any, arguments: Arguments, labels: Tensor | None
    ) -> tuple[tuple[int, int], torch.device]:
        if arguments.get("output_router_logits", vars(module.config).get("output_router_logits")):
            raise CannotFuse("the routers' logits are wanted")
        shape, device = checked_shape(arguments, labels)
        check_positions(arguments.get("position_ids"), shape, device)
        return shape, device

    def plan_call(self, module: Any, arguments: Arguments, reads: Reads) -> PlannedCall:
        """As ``plan``, for packed batches too, and with every layer kept for a cache."""
        if not arguments.keys() <= _UNDERSTOOD:  # first: ``generate`` is refused at every token
            raise CannotFuse("the call has a cache or other arguments")
        arguments = self._with_documents(module, arguments)
        if (wants_cache := self.wants_cache(module, arguments)) and not can_defer(module):
            raise CannotFuse("a cache is wanted")
        # With keep_padding=False nothing is kept to compute skipped rows, which real ones need.
        skips_real_tokens = not (reads.padding_later and masks_padding(module))
        planned = self.plan(module, arguments, reads, causal=skips_real_tokens)
        return planned._replace(defers_padding=planned.defers_padding or wants_cache)

    def wants_cache(self, module: Any, arguments: Arguments) -> bool:
        may_cache = not module.training or self.caches_in_training(module)
        return may_cache and wants_a_cache(module, module.config, arguments)

    def cache(self, planned: PlannedCall, encoded: Encoded) -> Any:
        if not self.wants_cache(planned.module, planned.arguments):
            return None
        with outside_modes():
            return deferred_causal_cache(planned, encoded)

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        request = request_for(module)
        try:
            planned = self.plan_call(module, call.arguments, request.reads)
            if request.refusal:
                raise CannotFuse(request.refusal)
        except CannotFuse as reason:
            note_refusal(module, reason)
            raise
        return functools.partial(self._run, planned, request)

    def fallback(self, module: Any, call: Call) -> Any:
        return super().fallback(module, self.kept_apart(module, call))

    def while_traced(self, module: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A trace cannot look at the positions. transformers does, if there is to be no cache."""
        given = {name for name, value in kwargs.items() if value is not None}
        may_be_packed = "position_ids" in given and not given & {"attention_mask", *_CACHES}
        return {**kwargs, "use_cache": False} if may_be_packed and module.training else kwargs

    def kept_apart(self, module: Any, call: Call) -> Call:
        """A call of the model or its head, in which transformers' layers respect documents."""
        arguments = dict(self._with_documents(module, call.arguments))
        if (is_start := arguments.pop(STARTS, None)) is None:
            return call
        is_hidden = is_start & ~starts_of(arguments["position_ids"].cpu())
        if is_hidden.any() and not attention_of(module.config).startswith("flash"):
            raise ValueError(
                "position_ids must restart at each document of cu_seq_lens_q: transformers' own "
                "layers, which this call needs, would attend across them"
            )
        return Call(call.forward, (), arguments, arguments)

    def _with_documents(self, module: Any, arguments: Arguments) -> Arguments:
        is_generating = not module.training and arguments.get("use_cache")
        if (is_generating and PACKED[0] not in arguments) or arguments.keys() & _CACHES:
            return arguments
        with outside_modes():
            return with_documents(arguments, self.wants_cache(module, arguments))

    def _run(self, planned: PlannedCall, request: Request) -> Any:
        module, (encoded, states) = planned.module, planned.run()
        request.encoded = encoded
        last = states[-1] if states else padded(encoded.read, planned.packing, encoded.dtype)
        output = defined_beside(module, self.output)(last, self.cache(planned, encoded), states)
        is_dict = planned.arguments.get("return_dict", module.config.return_dict)
        return output if is_dict else output.to_tuple()
