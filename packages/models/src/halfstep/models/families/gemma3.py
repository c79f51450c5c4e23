"""Gemma 3's text model: Qwen3's layers, with a norm after each branch and two rotary tables."""

from typing import Any

from halfstep.models.families.llama import (
    by_layer_type,
    read_attention,
    read_mlp,
    tokens_and_positions,
)
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.causal_lm import CausalLm
from halfstep.models.huggingface.decoder import Decoder
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.last_token import LastToken
from halfstep.models.huggingface.modules import norm
from halfstep.models.huggingface.planned_call import Embedded
from halfstep.models.huggingface.rms_norm import RmsNorm
from halfstep.models.layers.block import Block


def _read_layer(layer: Any, config: Any) -> list[Block]:
    kind = config.layer_types[layer.self_attn.layer_idx]
    attention = read_attention(layer, config, by_layer_type, rotary=kind)
    mlp = read_mlp(layer.mlp, layer.pre_feedforward_layernorm)
    return [
        attention._replace(branch_norm=norm(layer.post_attention_layernorm)),
        mlp._replace(branch_norm=norm(layer.post_feedforward_layernorm)),
    ]


def _is_version_4(model: Any) -> bool:
    return hasattr(model, "rotary_emb_local")


def _embed(model: Any, arguments: Arguments) -> Embedded:
    inputs = tokens_and_positions(model.embed_tokens, arguments)
    if _is_version_4(model):  # which has a module for each kind of layer
        modules = {"full_attention": model.rotary_emb, "sliding_attention": model.rotary_emb_local}
        return Embedded(inputs[0], {kind: each(*inputs) for kind, each in modules.items()})
    kinds = dict.fromkeys(model.config.layer_types)
    return Embedded(inputs[0], {kind: model.rotary_emb(*inputs, kind) for kind in kinds})


GEMMA3 = Family(
    "gemma3",
    {
        "Gemma3TextModel": Decoder(
            output="BaseModelOutputWithPast",
            called={"rotary_emb": "Gemma3RotaryEmbedding"},
            embed=_embed,
            layers="layers",
            read_layer=_read_layer,
            final_norm="norm",
            caches_in_training=lambda model: not _is_version_4(model),
        ),
        "Gemma3ForCausalLM": CausalLm(),
        "Gemma3TextForSequenceClassification": LastToken(),
        "Gemma3RMSNorm": RmsNorm(adds_one=True),
    },
    ("Gemma3DecoderLayer", "Gemma3Attention", "Gemma3MLP"),
)
