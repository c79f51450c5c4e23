"""ViT: norms before each block. Its modules have had two sets of names."""

from typing import Any

from torch import Tensor

from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.heads import Head, Rows
from halfstep.models.huggingface.image_encoder import ImageEncoder
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.modules import activation, attention_of, norm, rate, rate_of
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block
from halfstep.models.layers.refusal import CannotFuse


def read_attention(module: Any, pre_norm: Any, config: Any) -> Block:
    if hasattr(module, "q_proj"):
        own, inward, outward = module, (module.q_proj, module.k_proj, module.v_proj), module.o_proj
        size, p, dropout = own.head_dim, rate_of(own, "attention_dropout"), 0.0
    else:
        own, outward = module.attention, module.output.dense
        inward, size = (own.query, own.key, own.value), own.attention_head_size
        p, dropout = rate_of(own, "dropout_prob"), rate(module.output.dropout)
    if own.is_causal:
        raise CannotFuse("it is a decoder")
    is_eager = attention_of(config) == "eager"
    mixer = Attention(features(*inward) // size, p, is_eager, own.scaling)
    return Block(linear(*inward), mixer, linear(outward), dropout, pre_norm=norm(pre_norm))


def _read_layer(layer: Any, config: Any) -> list[Block]:
    attending = read_attention(layer.attention, layer.layernorm_before, config)
    if hasattr(layer, "mlp"):
        inward, function, outward = layer.mlp.fc1, layer.mlp.activation_fn, layer.mlp.fc2
        attending = attending._replace(dropout=(dropout := rate(layer.dropout)))
    else:
        inward, function = layer.intermediate.dense, layer.intermediate.intermediate_act_fn
        outward, dropout = layer.output.dense, rate(layer.output.dropout)
    parts = linear(inward), activation(function), linear(outward)
    return [attending, Block(*parts, dropout, pre_norm=norm(layer.layernorm_after))]


def _embed(model: Any, arguments: Arguments) -> Tensor:
    dtype = model.embeddings.patch_embeddings.projection.weight.dtype
    options = {
        name: arguments.get(name) for name in ("bool_masked_pos", "interpolate_pos_encoding")
    }
    return model.embeddings(arguments["pixel_values"].to(dtype), **options)  # type: ignore[no-any-return]


_PARTS = (
    "Layer", "Attention", "MLP", "Pooler", "ForMaskedImageModeling",
    "Encoder", "SelfAttention", "SelfOutput", "Intermediate", "Output",  # of earlier releases
)  # fmt: skip

VIT = Family(
    "vit",
    {
        "ViTModel": ImageEncoder(
            output="BaseModelOutputWithPooling",
            called={"embeddings": "ViTEmbeddings"},
            embed=_embed,
            layers=("layers", "encoder.layer"),
            read_layer=_read_layer,
            final_norm="layernorm",
        ),
        "ViTForImageClassification": Head(Rows.FIRST),
    },
    tuple(f"ViT{name}" for name in _PARTS),
)
