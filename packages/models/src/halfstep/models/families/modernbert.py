"""ModernBERT: norms before each block, a gated GELU, rotary positions, and local windows."""

from typing import Any

import torch

from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.encoder import Encoder
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.heads import Head, Rows
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.masked_lm import MaskedLm
from halfstep.models.huggingface.modules import activation, attention_of, norm, norm_or_none, rate
from halfstep.models.huggingface.planned_call import Embedded
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block
from halfstep.models.layers.refusal import CannotFuse


def _read_layer(layer: Any, config: Any) -> list[Block]:
    attention, mlp, kind = layer.attn, layer.mlp, layer.attention_type
    if attention.is_causal:
        raise CannotFuse("it is a decoder")
    reach = config.sliding_window
    mixer = Attention(
        heads=features(attention.Wqkv) // (3 * attention.head_dim),
        p=attention.attention_dropout * attention.training,
        is_eager=attention_of(config) == "eager",
        window=(reach, reach) if kind == "sliding_attention" else None,
        rotary=kind,
    )
    return [
        Block(
            pre_norm=norm_or_none(layer.attn_norm),
            inward=linear(attention.Wqkv),
            mixer=mixer,
            outward=linear(attention.Wo),
            dropout=rate(attention.out_drop),
        ),
        Block(
            pre_norm=norm_or_none(layer.mlp_norm),
            inward=linear(mlp.Wi),
            mixer=activation(mlp.act, gated=True, p=rate(mlp.drop)),
            outward=linear(mlp.Wo),
        ),
    ]


def _embed(model: Any, arguments: Arguments) -> Embedded:
    names = "input_ids", "inputs_embeds"
    embedded = model.embeddings(**{name: arguments.get(name) for name in names})
    positions = arguments.get("position_ids")
    if positions is None:
        positions = torch.arange(embedded.shape[1], device=embedded.device)[None]
    kinds = dict.fromkeys(model.config.layer_types)
    return Embedded(embedded, {kind: model.rotary_emb(embedded, positions, kind) for kind in kinds})


def _pooled(model: Any) -> Rows:
    return {"cls": Rows.FIRST, "mean": Rows.POOLED}.get(model.config.classifier_pooling, Rows.ALL)


def _read_transform(model: Any) -> list[Any]:
    if model.sparse_prediction:
        raise CannotFuse("sparse_prediction gives its logits another shape")
    return [linear(model.head.dense), activation(model.head.act), norm(model.head.norm)]


MODERNBERT = Family(
    "modernbert",
    {
        "ModernBertModel": Encoder(
            output="BaseModelOutput",
            called={
                "embeddings": "ModernBertEmbeddings",
                "rotary_emb": "ModernBertRotaryEmbedding",
            },
            embed=_embed,
            layers="layers",
            read_layer=_read_layer,
            final_norm="final_norm",
        ),
        "ModernBertForSequenceClassification": Head(_pooled),
        # With "cls" it takes each sequence's first real token, wherever that is.
        "ModernBertForMultipleChoice": Head(
            lambda m: Rows.ALL if _pooled(m) is Rows.ALL else Rows.POOLED
        ),
        "ModernBertForTokenClassification": Head(Rows.LABELLED, ("head", "drop", "classifier")),
        "ModernBertForQuestionAnswering": Head(Rows.ALL),
        "ModernBertForMaskedLM": MaskedLm(_read_transform, "decoder", has_loss_function=True),
    },
    tuple(f"ModernBert{name}" for name in ("EncoderLayer", "Attention", "MLP", "PredictionHead")),
)
