"""MPNet: BERT's layer, with one relative-position bias that all layers share."""

from typing import Any

from halfstep.models.families import bert, roberta
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.encoder import Encoder, EncoderRead
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.modules import norm, rate
from halfstep.models.huggingface.planned_call import Embedded
from halfstep.models.huggingface.relative_bias import bias_table
from halfstep.models.layers.block import Block
from halfstep.models.layers.refusal import CannotFuse


def _read_layer(layer: Any, config: Any) -> list[Block]:
    attention = layer.attention.attn
    projections = attention.q, attention.k, attention.v
    mixer = bert.read_attention(
        attention, config.num_attention_heads, features(*projections), config
    )
    attending = Block(
        inward=linear(*projections),
        mixer=mixer._replace(biased=True),
        outward=linear(attention.o),
        dropout=rate(layer.attention.dropout),
        post_norm=norm(layer.attention.LayerNorm),
    )
    return [attending, bert.read_feed_forward(layer)]


def _embed(model: Any, arguments: Arguments) -> Embedded:
    names = "input_ids", "inputs_embeds", "position_ids"
    hidden = model.embeddings(**{name: arguments.get(name) for name in names})
    encoder = model.encoder  # which takes 32 buckets, whatever the configuration says
    bias = bias_table(encoder.relative_attention_bias, hidden, encoder.relative_position_bucket, 32)
    return Embedded(hidden, bias=bias)


class _Encoder(Encoder):
    def read(self, module: Any) -> EncoderRead:
        read, bias = super().read(module), module.encoder.relative_attention_bias
        if bias.embedding_dim != module.config.num_attention_heads:
            raise CannotFuse("its attention has been resized or rescaled")
        return read


_ENCODER = _Encoder(
    "BaseModelOutputWithPooling",
    {"embeddings": "MPNetEmbeddings"},
    _embed,
    "encoder.layer",
    _read_layer,
)
_PARTS = (
    "Encoder", "Layer", "Attention", "SelfAttention", "Intermediate", "Output", "Pooler", "LMHead",
    "ClassificationHead",
)  # fmt: skip

MPNET = Family(
    "mpnet",
    {"MPNetModel": _ENCODER, **{f"MPNet{name}": head for name, head in roberta.HEADS.items()}},
    tuple(f"MPNet{name}" for name in _PARTS),
)
