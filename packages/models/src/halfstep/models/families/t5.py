"""T5, flan-T5 and mT5: RMS norms before each block, relative biases, and scores with no scale."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.known_code import release
from halfstep.models.huggingface.linears import features, linear, maybe_fp32_linear
from halfstep.models.huggingface.modules import activation, attention_of, norm, rate, rate_of
from halfstep.models.huggingface.planned_call import Embedded
from halfstep.models.huggingface.relative_bias import bias_table
from halfstep.models.huggingface.rms_norm import RmsNorm
from halfstep.models.huggingface.seq2seq import Seq2SeqLm
from halfstep.models.huggingface.seq2seq_stack import Seq2SeqStack
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block
from halfstep.models.layers.parts import Dropout
from halfstep.models.layers.refusal import CannotFuse


def _read_layer(layer: Any, config: Any) -> list[Block]:
    own, *crossing, feed_forward = layer.layer
    if len(crossing) != config.is_decoder:
        raise CannotFuse("its blocks have been changed")
    attention = own.SelfAttention
    blocks = [_attending(own, attention, config, causal=config.is_decoder, biased=True)]
    blocks += [_attending(each, each.EncDecAttention, config, cross=True) for each in crossing]
    return [*blocks, _feeding_forward(feed_forward)]


def _attending(block: Any, attention: Any, config: Any, **kind: bool) -> Block:
    q, k, v, is_cross = attention.q, attention.k, attention.v, "cross" in kind
    if features(q, k, v) != config.num_heads * config.d_kv or attention.n_heads != config.num_heads:
        raise CannotFuse("its attention has been resized or rescaled")
    is_causal = kind.get("causal", False)
    if getattr(attention, "is_causal", is_causal) != is_causal:
        raise CannotFuse("is_causal has been changed on its attention")
    if is_cross and attention.has_relative_attention_bias:
        raise CannotFuse("its cross-attention has a bias")
    is_eager, scale = attention_of(config) == "eager", getattr(attention, "scaling", 1.0)
    return Block(
        pre_norm=norm(block.layer_norm),
        inward=linear(q) if is_cross else linear(q, k, v),
        source=linear(k, v) if is_cross else None,
        mixer=Attention(config.num_heads, rate_of(attention), is_eager, scale, **kind),  # type: ignore[arg-type]
        outward=linear(attention.o),
        dropout=rate(block.dropout),
    )


def _feeding_forward(block: Any) -> Block:
    mlp = block.DenseReluDense
    inward = [mlp.wi_0, mlp.wi_1] if hasattr(mlp, "wi_0") else [mlp.wi]
    features(*inward), features(mlp.wo)
    if mlp.wo.weight.dtype is torch.float16:
        raise CannotFuse("wo is in fp16, so transformers clamps the sums that overflow")
    return Block(
        pre_norm=norm(block.layer_norm),
        inward=linear(*inward),
        mixer=activation(mlp.act, gated=len(inward) > 1, p=rate(mlp.dropout)),
        outward=maybe_fp32_linear(mlp.wo, inward[0]),
        dropout=rate(block.dropout),
    )


def _embed(stack: Any, arguments: Arguments) -> Embedded:
    if (hidden := arguments.get("inputs_embeds")) is None:
        hidden = stack.embed_tokens(arguments["input_ids"])
    first = stack.block[0].layer[0].SelfAttention  # every layer uses this one's bias
    sizes = first.relative_attention_num_buckets, first.relative_attention_max_distance
    bucket_of = getattr(type(first), "_relative_position_bucket")  # noqa: B009
    bias = bias_table(
        first.relative_attention_bias, hidden, bucket_of, not first.is_decoder, *sizes
    )
    return Embedded(Dropout(rate(stack.dropout))(hidden), bias=bias)


def _t5_scale(model: Any) -> float:
    is_scaled = getattr(model.config, "scale_decoder_outputs", model.config.tie_word_embeddings)
    return model.model_dim**-0.5 if is_scaled else 1.0


def _mt5_scale(model: Any) -> float:
    """transformers 5 never scales it."""
    is_scaled = release().startswith("4.") and model.config.tie_word_embeddings
    return model.model_dim**-0.5 if is_scaled else 1.0


def _shift(model: Any, labels: Tensor) -> Any:
    return getattr(model, "_shift_right")(labels)  # noqa: B009


class _Stack(Seq2SeqStack):
    def read(self, module: Any) -> Any:
        read, first = super().read(module), module.block[0].layer[0].SelfAttention
        if not first.has_relative_attention_bias or module.is_decoder != module.config.is_decoder:
            raise CannotFuse("its blocks have been changed")
        if first.relative_attention_bias.embedding_dim != module.config.num_heads:
            raise CannotFuse("its attention has been resized or rescaled")
        return read


def _family(prefix: str, scale: Callable[[Any], float]) -> Family:
    stack = _Stack(
        output="BaseModelOutputWithPastAndCrossAttentions",
        called={},
        embed=_embed,
        layers="block",
        read_layer=_read_layer,
        final_norm="final_layer_norm",
        final_dropout="dropout",
        fp32_linears="wo",
        head_size=lambda stack: stack.config.d_kv,
    )
    fusions = {
        "LayerNorm": RmsNorm(narrows=True),  # unless transformers has put Apex's in its place
        "Stack": stack,
        "ForConditionalGeneration": Seq2SeqLm(
            scale, _shift, caches_with_labels=True, fuses_loss_alone=True
        ),
    }
    parts = (
        "Block", "LayerSelfAttention", "LayerCrossAttention", "Attention", "LayerFF",
        "DenseActDense", "DenseGatedActDense",
    )  # fmt: skip
    named: Any = {prefix + name: fusion for name, fusion in fusions.items()}
    return Family(prefix.lower(), named, tuple(prefix + name for name in parts))


T5, MT5 = _family("T5", _t5_scale), _family("MT5", _mt5_scale)
