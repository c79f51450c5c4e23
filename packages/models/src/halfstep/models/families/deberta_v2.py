"""DeBERTa-v2 and v3: BERT's layer, with attention between content and relative positions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.models.families import bert
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.encoder import Encoder, EncoderRead
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.fusion import defined_beside
from halfstep.models.huggingface.guards import class_name_of, walk
from halfstep.models.huggingface.heads import Head, Rows
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.masked_lm import MaskedLm
from halfstep.models.huggingface.modules import activation, norm, rate
from halfstep.models.huggingface.planned_call import Embedded
from halfstep.models.huggingface.vocabulary import VocabularyHead
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block
from halfstep.models.layers.packing import Buckets
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.ops.linear import Linear

_USUAL_LENGTH = 512


def _read_layer(layer: Any, config: Any) -> list[Block]:
    own, attended = layer.attention.self, layer.attention.output
    if not (own.relative_attention and "c2p" in own.pos_att_type and "p2c" in own.pos_att_type):
        raise CannotFuse("its attention lacks the c2p or the p2c term")
    inward = own.query_proj, own.key_proj, own.value_proj
    source = own.key_proj, own.query_proj
    if not own.share_att_key:
        source = own.pos_key_proj, own.pos_query_proj
    heads = own.num_attention_heads
    size = features(*inward, *source) // heads
    # The scale is rounded to fp32, as in transformers.
    scale = 1 / torch.tensor(3.0 * size, dtype=torch.float32, device="cpu").sqrt().item()
    attending = Block(
        inward=linear(*inward),
        source=linear(*source),
        source_dropout=rate(own.pos_dropout),
        mixer=Attention(heads, rate(own.dropout), True, scale, disentangled=True),
        outward=linear(attended.dense),
        dropout=rate(attended.dropout),
        post_norm=norm(attended.LayerNorm),
    )
    return [attending, bert.read_feed_forward(layer)]


def _embed(model: Any, arguments: Arguments) -> Embedded:
    names = "input_ids", "inputs_embeds", "token_type_ids", "position_ids"
    mask, encoder = arguments.get("attention_mask"), model.encoder
    hidden = model.embeddings(mask=mask, **{name: arguments.get(name) for name in names})
    length = hidden.shape[1]
    longest = max(1 << (length - 1).bit_length(), _USUAL_LENGTH)  # so that few tables are made
    settings = _span(encoder), encoder.position_buckets, encoder.max_relative_positions
    bucket_of = defined_beside(model, "make_log_bucket_position")
    with outside_modes():
        rows, on_host = _rows_by_distance(bucket_of, longest, hidden.device, *settings)
        start, end = longest - length, longest + length - 1
        first, last = on_host[end - 1], on_host[start]
        # A GPU's products are quickest on a multiple of 8.
        size = min((last - first + 8) // 8 * 8, 2 * settings[0])
        first = min(first, 2 * settings[0] - size)
        buckets = Buckets(rows[start:end] - first, size)
        used = encoder.rel_embeddings.weight[first : first + size]
    # Not a view of the weight: lazy logits may read it after the optimizer's step.
    used = encoder.LayerNorm(used) if "layer_norm" in encoder.norm_rel_ebd else used.clone()
    after_first = None if encoder.conv is None else functools.partial(_convolve, encoder.conv, mask)
    return Embedded(hidden, memory=used, buckets=buckets, after_first_layer=after_first)


def _span(encoder: Any) -> int:
    """Half of the rows of the relative embeddings."""
    count = encoder.position_buckets
    return int(count if count > 0 else encoder.max_relative_positions)


@functools.lru_cache(64)
def _rows_by_distance(
    bucket_of: Callable[..., Tensor],
    length: int,
    device: torch.device,
    span: int,
    count: int,
    farthest: int,
) -> tuple[Tensor, list[int]]:
    """The relative embedding of each distance from a query to a key. They descend."""
    with torch.inference_mode(False):
        relative = torch.arange(length - 1, -length, -1, device=device)  # a query's minus a key's
        if count > 0:
            relative = bucket_of(relative, count, farthest).long()
        rows = (relative + span).clamp(0, 2 * span - 1)
    return rows, rows.tolist()


def _convolve(conv: Any, mask: Tensor | None, embedded: Tensor, output: Tensor) -> Any:
    """v2's models add a convolution of the embeddings to the first layer's output."""
    return conv(embedded, output, embedded.new_ones(embedded.shape[:2]) if mask is None else mask)


class _Encoder(Encoder):
    def read(self, module: Any) -> EncoderRead:
        read, encoder = super().read(module), module.encoder
        span = _span(encoder)
        spans = {layer.attention.self.pos_ebd_size for layer in encoder.layer}
        if spans != {span} or len(encoder.rel_embeddings.weight) < 2 * span:
            raise CannotFuse("its relative positions have been resized")
        count = encoder.position_buckets
        if count > 0 and encoder.max_relative_positions - 1 <= count // 2:
            raise CannotFuse("max_relative_positions is so small that its buckets are out of order")
        if module.z_steps > 1:
            raise CannotFuse("z_steps repeats its last layer")
        if encoder.conv is not None and len(encoder.layer) < 2:
            raise CannotFuse("its convolution follows its last layer")
        # Padding that is computed later would miss the convolution.
        return read._replace(can_defer_padding=encoder.conv is None)


def _pooled(model: Any) -> Rows:
    if (name := class_name_of(model.pooler)) != "ContextPooler":
        raise CannotFuse(f"its pooler is a {name}, which may read any token")
    return Rows.FIRST


class _MaskedLm(MaskedLm):
    """Without ``legacy``, its head multiplies by the word embeddings, and has no decoder."""

    def read_head(self, module: Any) -> VocabularyHead:
        if module.legacy:
            return super().read_head(module)
        head, words = module.lm_predictions.lm_head, module.deberta.embeddings.word_embeddings
        transform = [linear(head.dense), activation(head.transform_act_fn), norm(head.LayerNorm)]
        if type(words) is not torch.nn.Embedding:
            raise CannotFuse("its word embeddings have been replaced")
        return VocabularyHead(transform, Linear([words.weight], []), head.bias)

    def watched(self, module: Any) -> list[Any]:
        return super().watched(module) + walk(module.deberta.embeddings)


_ENCODER = _Encoder(
    "BaseModelOutput",
    {"embeddings": "DebertaV2Embeddings"},
    _embed,
    "encoder.layer",
    _read_layer,
    padding_sees_all=True,
)
_HEADS: dict[str, Any] = {
    **bert.HEADS,
    "ForSequenceClassification": Head(_pooled),
    "ForMultipleChoice": Head(_pooled),
    "ForMaskedLM": _MaskedLm(bert.read_transform, "cls.predictions.decoder"),
}
_PARTS = (
    "Encoder", "Layer", "Attention", "SelfOutput", "Intermediate", "Output", "OnlyMLMHead",
    "LMPredictionHead",
)  # fmt: skip
_LEGACY_PARTS = "OnlyMLMHead", "LMPredictionHead", "PredictionHeadTransform"

DEBERTA_V2 = Family(
    "deberta_v2",
    {"DebertaV2Model": _ENCODER, **{f"DebertaV2{name}": head for name, head in _HEADS.items()}},
    (
        *(f"DebertaV2{name}" for name in _PARTS),
        *(f"LegacyDebertaV2{name}" for name in _LEGACY_PARTS),
        *("DisentangledSelfAttention", "ConvLayer", "ContextPooler"),
    ),
)
