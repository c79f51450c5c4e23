"""Llama and Mistral: RMS norms before each block, rotary positions, grouped queries, a gated MLP.

Qwen and Gemma are read with the same functions.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.causal_lm import CausalLm
from halfstep.models.huggingface.decoder import Decoder
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.last_token import LastToken
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.modules import activation, attention_of, norm, rate_of
from halfstep.models.huggingface.planned_call import Embedded
from halfstep.models.huggingface.rms_norm import RmsNorm
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block
from halfstep.models.layers.head_norms import HeadNorms
from halfstep.models.layers.parts import CalledOnBatch, Chain
from halfstep.models.layers.refusal import CannotFuse

# From the configuration and a layer's number, to how many tokens its queries see. None for all.
Window = Callable[[Any, int], int | None]


def in_every_layer(config: Any, index: int) -> Any:
    return config.sliding_window


def by_layer_type(config: Any, index: int) -> Any:
    if (kind := config.layer_types[index]) not in ("full_attention", "sliding_attention"):
        raise CannotFuse(f"it has a layer with {kind}")
    return config.sliding_window if kind == "sliding_attention" else None


def read_attention(layer: Any, config: Any, window: Window | None, rotary: str = "all") -> Block:
    own = layer.self_attn
    heads, kv_heads = (features(*each) // own.head_dim for each in ([own.q_proj], _keys(own)))
    if not own.is_causal or heads != kv_heads * own.num_key_value_groups:
        raise CannotFuse("its attention has been resized, or is not causal")
    span = window and window(config, own.layer_idx)
    mixer = Attention(
        heads,
        kv_heads=kv_heads,
        p=rate_of(own, "attention_dropout"),
        is_eager=attention_of(config) == "eager",
        scale=own.scaling,
        window=None if span is None else (span - 1, 0),
        rotary=rotary,
        causal=True,
    )
    norms = [norm(own.q_norm), norm(own.k_norm)] if hasattr(own, "q_norm") else None
    return Block(
        pre_norm=norm(layer.input_layernorm),
        inward=linear(own.q_proj, *_keys(own)),
        head_norms=HeadNorms(norms[0], norms[1], heads, kv_heads) if norms else None,
        mixer=mixer,
        outward=linear(own.o_proj),
    )


def _keys(attention: Any) -> list[Any]:
    return [attention.k_proj, attention.v_proj]


def read_mlp(mlp: Any, before: Any) -> Block:
    if hasattr(mlp, "experts"):
        return Block(Chain([]), CalledOnBatch([mlp]), Chain([]), pre_norm=norm(before))
    features(mlp.gate_proj, mlp.up_proj)
    inward, mixer = linear(mlp.gate_proj, mlp.up_proj), activation(mlp.act_fn, gated=True)
    return Block(inward, mixer, linear(mlp.down_proj), pre_norm=norm(before))


def _read_layer(window: Window | None, layer: Any, config: Any) -> list[Block]:
    mlp = read_mlp(layer.mlp, layer.post_attention_layernorm)
    return [read_attention(layer, config, window), mlp]


def tokens_and_positions(embedding: Any, arguments: Arguments) -> tuple[Tensor, Tensor]:
    embedded, positions = arguments.get("inputs_embeds"), arguments.get("position_ids")
    if embedded is None:
        embedded = embedding(arguments["input_ids"])
    if positions is None:
        positions = torch.arange(embedded.shape[1], device=embedded.device)[None]
    return embedded, positions


def _embed(model: Any, arguments: Arguments) -> Embedded:
    """The model's own module makes the rotary tables, so every kind of scaling holds."""
    embedded, positions = tokens_and_positions(model.embed_tokens, arguments)
    return Embedded(embedded, {"all": model.rotary_emb(embedded, positions)})


def like_llama(
    package: str, prefix: str, window: Window | None = None, experts: tuple[str, ...] = ()
) -> Family:
    """``experts`` are the names of the classes in a mixture of experts, without the prefix."""
    decoder = Decoder(
        output="MoeModelOutputWithPast" if experts else "BaseModelOutputWithPast",
        called={"rotary_emb": f"{prefix}RotaryEmbedding"},
        embed=_embed,
        layers="layers",
        read_layer=functools.partial(_read_layer, window),
        final_norm="norm",
    )
    return Family(
        package,
        {
            f"{prefix}Model": decoder,
            f"{prefix}ForCausalLM": CausalLm("Moe" * bool(experts) + "CausalLMOutputWithPast"),
            f"{prefix}ForSequenceClassification": LastToken(),
            f"{prefix}RMSNorm": RmsNorm(),
        },
        tuple(prefix + name for name in ("DecoderLayer", "Attention", "MLP", *experts)),
    )


LLAMA = like_llama("llama", "Llama")
MISTRAL = like_llama("mistral", "Mistral", in_every_layer)
