"""The fused forward of a model with no head: embed, drop the padding, encode, and pad again.

It falls back to transformers' own forward if any module in the layers has a hook, since hooks
expect padded shapes.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.core.amp_modes import outside_modes
from halfstep.core.subclass import original_class
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.call_checks import check_positions, check_window, checked_shape
from halfstep.models.huggingface.documents import STARTS
from halfstep.models.huggingface.fusion import Call, Fusion, defined_beside, memo_of
from halfstep.models.huggingface.guards import check_known, class_name_of, has_hooks
from halfstep.models.huggingface.known_code import is_from_transformers
from halfstep.models.huggingface.modules import attention_of, norm_or_none, rate
from halfstep.models.huggingface.padding import (
    describe_padding,
    note_batch,
    note_refusal,
    with_padding,
)
from halfstep.models.huggingface.planned_call import Embedded, PlannedCall, padded
from halfstep.models.layers.block import Block, Layer
from halfstep.models.layers.parts import Chain, Dropout
from halfstep.models.layers.plan import EVERYTHING, Reads, plan, plan_documents
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.layers.stack import Encoded, Stack
from halfstep.models.ops.product import best_row_multiple

# An encoder ignores `num_items_in_batch` and `use_cache`.
OPTIONS = {"output_attentions", "output_hidden_states", "return_dict", "num_items_in_batch"}
_UNDERSTOOD = {
    "input_ids", "inputs_embeds", "token_type_ids", "position_ids", "attention_mask", "use_cache",
    *OPTIONS,
}  # fmt: skip
_ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")


@dataclasses.dataclass
class Request:
    """The rows that a head needs from its encoder. The encoder fills in ``encoded``."""

    encoder: nn.Module
    reads: Reads
    refusal: str | None = None  # why a decoder is to run transformers' layers, if it is
    encoded: Encoded | None = None


head_request = contextvars.ContextVar[Request | None]("head_request", default=None)


@contextlib.contextmanager
def reading(encoder: nn.Module, reads: Reads, refusal: str | None = None) -> Iterator[Request]:
    """Tell an encoder which rows will be read of the calls inside."""
    token = head_request.set(request := Request(encoder, reads, refusal))
    try:
        yield request
    finally:
        head_request.reset(token)


def request_for(encoder: nn.Module) -> Request:
    """Its head's, or else that of a caller who may read any token."""
    request = head_request.get()
    return request if request and request.encoder is encoder else Request(encoder, Reads(True))


class EncoderRead(NamedTuple):
    stack: Stack
    pooled: Reads  # what its pooler reads: nothing, if it has none
    # The narrowest window, if the model gives a query that sees no key an average of all values.
    averaging_window: tuple[int, int] | None
    ties_last_state: bool
    can_defer_padding: bool = True


@dataclasses.dataclass(frozen=True)
class Encoder(Fusion[EncoderRead]):
    """How to run a family's model with no head.

    Args:
        output: the name of the class that it returns.
        called: the modules that ``embed`` calls, each with the name of its class.
        embed: from the model and a call's arguments, to the first layer's input.
        layers: the path of the list of layers, or the paths that releases give it. The fused code
            replaces its top module.
        read_layer: from a layer's module, and the model's configuration, to its blocks.
        final_norm, final_dropout: the names of the modules after the last layer.
        fp32_linears: the name of the linear layers that the family's reader lets stay in fp32.
        ties_last_state: whether the last of the hidden states is from after the final norm.
        padding_sees_all: whether a padding token's attention averages its whole padded sequence.
        plans_after_embedding: whether only the embeddings tell the shape of a batch with no mask.
    """

    output: str
    called: Mapping[str, str]
    embed: Callable[[Any, Arguments], Tensor | Embedded]
    layers: str | tuple[str, ...]
    read_layer: Callable[[Any, Any], list[Block]]
    final_norm: str | None = None
    final_dropout: str | None = None
    fp32_linears: str | None = None
    ties_last_state: bool = True
    padding_sees_all: bool = False
    plans_after_embedding: bool = False

    gain = "whole layers"

    def read(self, module: Any) -> EncoderRead:
        kind, config = original_class(module), module.config
        if kind is not defined_beside(module, kind.__name__):  # FSDP makes one after `fuse`
            raise CannotFuse(f"{kind.__name__} is a subclass, which may compute something else")
        self.check_role(config)
        if getattr(config, "torchscript", False):
            raise CannotFuse("it is set up for TorchScript")
        if (attention := attention_of(config)) not in _ATTENTIONS:
            raise CannotFuse(f"its attention is {attention}, which halfstep does not know")
        if not all(map(is_from_transformers, self.outside(module))):
            raise CannotFuse(f"the attention function {attention} has been replaced")
        for name, own in self.called.items():
            if original_class(getattr(module, name)) is not defined_beside(module, own):
                raise CannotFuse(f"{name} is of another class, which may take other arguments")
        if "rotary_emb" in self.called and [*module.rotary_emb.parameters()]:
            raise CannotFuse("its rotary positions are trained")
        paths = (self.layers,) if isinstance(self.layers, str) else self.layers
        path = next((each for each in paths if hasattr(module, each.partition(".")[0])), paths[0])
        replaced = path.partition(".")[0], self.final_norm, self.final_dropout
        for name in filter(None, replaced):
            check_known(name, getattr(module, name), no_hooks=True, fp32=self.fp32_linears)
        layers = [
            Layer(self.read_layer(each, config), _checkpoint_of(each))
            for each in module.get_submodule(path)
        ]
        if not layers:
            raise CannotFuse("it has no layers")
        final: Any = self.final_norm and norm_or_none(getattr(module, self.final_norm))
        if self.final_dropout:
            final = Chain(
                [*filter(None, [final]), Dropout(rate(getattr(module, self.final_dropout)))]
            )
        mixers = (block.mixer for layer in layers for block in layer.blocks)
        windows = [window for each in mixers if (window := getattr(each, "window", None))]
        window = min(windows) if windows and attention == "eager" else None
        return EncoderRead(Stack(layers, final), _pooled(module), window, self.ties_last_state)

    def check_role(self, config: Any) -> None:
        if getattr(config, "is_decoder", False) or getattr(config, "is_causal", False):
            raise CannotFuse("it is a decoder")

    def check_call(
        self, module: Any, arguments: Arguments, labels: Tensor | None
    ) -> tuple[tuple[int, int], torch.device]:
        """The batch's shape and device, if the fused forward supports these arguments."""
        if not arguments.keys() <= _UNDERSTOOD:
            raise CannotFuse("the call has other arguments")
        if "position_ids" in arguments and "attention_mask" not in arguments:
            raise CannotFuse("the positions may mark off sequences that share a row")
        shape, device = checked_shape(arguments, labels)
        if "rotary_emb" in self.called:
            check_positions(arguments.get("position_ids"), shape, device)
        return shape, device

    def outside(self, module: Any) -> list[Any]:
        registered = defined_beside(module, "ALL_ATTENTION_FUNCTIONS") or {}
        return [*filter(None, [registered.get(attention_of(module.config))])]

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        request = request_for(module)
        try:
            planned = self.plan(module, call.arguments, request.reads)
        except CannotFuse as reason:
            note_refusal(module, reason)
            raise
        return functools.partial(self._output, planned, request, call)

    def describe(self, module: Any, reads: Reads = Reads(tokens=True)) -> str:  # noqa: B008
        reads = _with_outputs(self.recall(module), module.config, {}, reads)[0]
        phrases = [self.describe_padding(module, reads)]
        if reads == Reads(first=True):
            phrases.insert(0, "runs the last layer on the first token only")
        if refusal := memo_of(module).refusal:
            phrases.append(f"but its last call ran transformers' own layers, because {refusal}")
        return "; ".join(filter(None, phrases))

    def describe_padding(self, module: Any, reads: Reads) -> str:
        return describe_padding(module, reads)

    def pooled(self, module: Any, last: Tensor) -> dict[str, Tensor | None]:
        """The output's fields that follow ``last_hidden_state``."""
        if not hasattr(module, "pooler"):
            return {}
        return {"pooler_output": None if module.pooler is None else module.pooler(last)}

    def plan(
        self, module: Any, arguments: Arguments, reads: Reads, causal: bool = False
    ) -> PlannedCall:
        """Plan a call whose caller needs these rows, or raise CannotFuse."""
        read = self.recall(module)
        reads, wants_states = _with_outputs(read, module.config, arguments, reads)
        reads = with_padding(module, reads)

        with outside_modes():
            shape, device = self.check_call(module, arguments, reads.labels)
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise CannotFuse("a CUDA graph would replay this batch's plan")
            # Add alignment rows only when callers cannot see them: skipped padding holds zeros.
            is_shown = (reads.tokens and not reads.masks_padding) or reads.labels is not None
            multiple = 1 if is_shown else best_row_multiple(read.stack.layers[0].parameters[0])
            mask = arguments.get("attention_mask")
            if (is_start := arguments.get(STARTS)) is not None:
                packing = plan_documents(is_start, reads, device, causal)
            else:
                packing = plan(mask, reads, shape, device, multiple, causal, self.padding_sees_all)
            defers = reads.padding_later and packing.skips_padding
            if (window := read.averaging_window) is not None:
                check_window(mask, reads, window)
        note_batch(module, packing)
        outputs = wants_states, defers, self.ties_last_state
        planned = PlannedCall(self.embed, module, arguments, read.stack, packing, *outputs)
        if self.plans_after_embedding:
            return planned._replace(replan=functools.partial(plan, None, reads, multiple=1))
        return planned

    def _output(self, planned: PlannedCall, request: Request, call: Call) -> Any:
        module = planned.module
        encoded, states = planned.run()
        request.encoded = encoded
        if states and self.ties_last_state:
            last = states[-1]
        else:
            last = padded(encoded.read, encoded.batch.packing, encoded.dtype)
        fields = {"last_hidden_state": last, **self.pooled(module, last)}
        output = defined_beside(module, self.output)(**fields, hidden_states=states)
        if call.arguments.get("return_dict", module.config.return_dict):
            return output
        # Only transformers 4 names this argument. Its tuples hold None if there is no pooler.
        if "return_dict" in inspect.signature(call.forward).parameters:
            return *fields.values(), *([states] if states else [])
        return output.to_tuple()


def _checkpoint_of(layer: Any) -> Any:
    is_on = getattr(layer, "gradient_checkpointing", False) and layer.training
    return getattr(layer, "_gradient_checkpointing_func") if is_on else None  # noqa: B009


def _pooled(model: Any) -> Reads:
    if (pooler := getattr(model, "pooler", None)) is None:
        return Reads()
    try:
        check_known("pooler", pooler, no_hooks=False)
    except CannotFuse:
        return EVERYTHING
    if not class_name_of(pooler).endswith("Pooler"):  # only that one takes the first token
        return EVERYTHING
    return Reads(first=True, tokens=any(map(has_hooks, pooler.modules())))


def _with_outputs(
    read: EncoderRead, config: Any, arguments: Arguments, reads: Reads
) -> tuple[Reads, bool]:
    """Add what the pooler and the optional outputs read. Also says if hidden states are wanted."""
    wants_states = arguments.get("output_hidden_states", config.output_hidden_states)
    if arguments.get("output_attentions", config.output_attentions):
        raise CannotFuse("attentions are wanted")
    if wants_states not in (True, False, None) or type(wants_states) is int:
        raise CannotFuse("only some hidden states are wanted")
    is_changed = vars(config).get("tie_last_hidden_states") is (not read.ties_last_state)
    if wants_states and is_changed and read.stack.final_norm:
        raise CannotFuse("the last hidden state is wanted from the other side of the final norm")
    if reads.padding_later and not read.can_defer_padding:
        reads = reads._replace(tokens=True, padding_later=False)
    pooled = read.pooled
    if wants_states or pooled.tokens:
        reads = reads._replace(tokens=True, padding_later=False, masks_padding=False)
    if pooled.first:
        reads = reads._replace(first=True)
    return EVERYTHING if pooled.padding else reads, bool(wants_states)
