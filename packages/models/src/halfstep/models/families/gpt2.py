"""GPT-2: layer norms before each block, learned positions, and transposed weights."""

from typing import Any

from halfstep.models.families.llama import tokens_and_positions
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.causal_lm import CausalLm
from halfstep.models.huggingface.decoder import Decoder
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.last_token import LastToken
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.modules import activation, attention_of, norm, rate
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block
from halfstep.models.layers.refusal import CannotFuse


def _read_layer(layer: Any, config: Any) -> list[Block]:
    own, mlp, is_eager = layer.attn, layer.mlp, attention_of(config) == "eager"
    width = features(own.c_attn) // 3
    if not own.is_causal or own.split_size != width or width % own.head_dim:
        raise CannotFuse("its attention has been resized, or is not causal")
    is_usual = own.scale_attn_weights and not own.scale_attn_by_inverse_layer_idx
    if not (is_usual or hasattr(own, "scaling")):  # before transformers 5.4 only eager obeys it
        raise CannotFuse("its attention has been rescaled")
    if own.training != own.attn_dropout.training:  # releases differ on which one decides
        raise CannotFuse("its attention's dropout is in another mode")
    scale = getattr(own, "scaling", None)
    mixer = Attention(width // own.head_dim, rate(own.attn_dropout), is_eager, scale, causal=True)
    return [
        Block(
            pre_norm=norm(layer.ln_1),
            inward=linear(own.c_attn),
            mixer=mixer,
            outward=linear(own.c_proj),
            dropout=rate(own.resid_dropout),
        ),
        Block(
            pre_norm=norm(layer.ln_2),
            inward=linear(mlp.c_fc),
            mixer=activation(mlp.act),
            outward=linear(mlp.c_proj),
            dropout=rate(mlp.dropout),
        ),
    ]


def _embed(model: Any, arguments: Arguments) -> Any:
    embedded, positions = tokens_and_positions(model.wte, arguments)
    embedded = embedded + model.wpe(positions)
    if (types := arguments.get("token_type_ids")) is not None:
        embedded = embedded + model.wte(types.view(-1, embedded.shape[1]))
    return model.drop(embedded)


GPT2 = Family(
    "gpt2",
    {
        "GPT2Model": Decoder(
            output="BaseModelOutputWithPastAndCrossAttentions",
            called={},
            embed=_embed,
            layers="h",
            read_layer=_read_layer,
            final_norm="ln_f",
        ),
        "GPT2LMHeadModel": CausalLm("CausalLMOutputWithCrossAttentions"),
        "GPT2ForSequenceClassification": LastToken(),
    },
    ("GPT2Block", "GPT2Attention", "GPT2MLP"),
)
