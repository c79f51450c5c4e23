"""BART, with a norm after each block; mBART, with one before; and Marian, with fixed positions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.fusion import defined_beside
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.modules import activation, attention_of, norm, rate_of
from halfstep.models.huggingface.seq2seq import Seq2SeqLm
from halfstep.models.huggingface.seq2seq_stack import Seq2SeqStack
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block
from halfstep.models.layers.parts import Dropout
from halfstep.models.layers.refusal import CannotFuse

_FP16_LIMIT = torch.finfo(torch.float16).max - 1000


def read_layer(layer: Any, config: Any, norms_first: bool = False) -> list[Block]:
    """An encoder's layer or a decoder's. Whisper's have the same names."""
    is_decoder = hasattr(layer, "encoder_attn")

    def block(norm_name: str, **parts: Any) -> Block:
        parts["pre_norm" if norms_first else "post_norm"] = norm(getattr(layer, norm_name))
        return Block(dropout=rate_of(layer), **parts)

    blocks = [block("self_attn_layer_norm", **_attending(layer.self_attn, config, is_decoder))]
    if is_decoder:
        parts = _attending(layer.encoder_attn, config, False, cross=True)
        blocks.append(block("encoder_attn_layer_norm", **parts))
    feed_forward = block(
        "final_layer_norm",
        inward=linear(layer.fc1),
        mixer=activation(layer.activation_fn, p=rate_of(layer, "activation_dropout")),
        outward=linear(layer.fc2),
        fp16_limit=_FP16_LIMIT if norms_first and not is_decoder else None,
    )
    return [*blocks, feed_forward]


def _attending(attention: Any, config: Any, causal: bool, cross: bool = False) -> dict[str, Any]:
    q, k, v = attention.q_proj, attention.k_proj, attention.v_proj
    if features(q, k, v) != attention.num_heads * attention.head_dim:
        raise CannotFuse("its attention has been resized or rescaled")
    if attention.is_causal != causal:
        raise CannotFuse("is_causal has been changed on its attention")
    settings = rate_of(attention), attention_of(config) == "eager", attention.scaling
    return {
        "inward": linear(q) if cross else linear(q, k, v),
        "source": linear(k, v) if cross else None,
        "mixer": Attention(attention.num_heads, *settings, causal=causal, cross=cross),
        "outward": linear(attention.out_proj),
    }


def head_size(decoder: Any) -> int:
    return int(decoder.layers[0].self_attn.head_dim)


def _embed(stack: Any, arguments: Arguments) -> Tensor:
    if (hidden := arguments.get("inputs_embeds")) is None:
        hidden = stack.embed_tokens(arguments["input_ids"])
    # The positions' module looks only at its argument's shape.
    hidden = stack.layernorm_embedding(hidden + stack.embed_positions(hidden[:1]))
    return Dropout(rate_of(stack))(hidden)


def _embed_marian(stack: Any, arguments: Arguments) -> Tensor:
    if (hidden := arguments.get("inputs_embeds")) is None:
        hidden = stack.embed_tokens(arguments["input_ids"]) * stack.embed_scale
    elif type(stack).__name__.endswith("Decoder"):  # the encoder takes given ones as they are
        hidden = hidden * stack.embed_scale
    return Dropout(rate_of(stack))(hidden + stack.embed_positions(hidden.shape[:-1]))


def _shift_from_last_label(model: Any, labels: Tensor) -> Any:
    return defined_beside(model, "shift_tokens_right")(labels, model.config.pad_token_id)


def _family(
    prefix: str,
    head: str,
    positions: str,
    embed: Callable[[Any, Arguments], Tensor],
    norms_first: bool = False,
    **of_head: Any,
) -> Family:
    stack = Seq2SeqStack(
        output="BaseModelOutput",
        called={"embed_positions": prefix + positions},
        embed=embed,
        layers="layers",
        read_layer=functools.partial(read_layer, norms_first=norms_first),
        final_norm="layer_norm" if norms_first else None,
        head_size=head_size,
    )
    fusions: Any = {f"{prefix}Encoder": stack, f"{prefix}Decoder": stack}
    fusions[head] = Seq2SeqLm(**of_head)
    parts = ("Model", "EncoderLayer", "DecoderLayer", "Attention", positions)
    return Family(prefix.lower(), fusions, tuple(prefix + name for name in parts))


_LEARNED = "LearnedPositionalEmbedding"
BART = _family("Bart", "BartForConditionalGeneration", _LEARNED, _embed)
MBART = _family(
    "MBart",
    "MBartForConditionalGeneration",
    _LEARNED,
    _embed,
    norms_first=True,
    shift=_shift_from_last_label,
)
MARIAN = _family("Marian", "MarianMTModel", "SinusoidalPositionalEmbedding", _embed_marian)
