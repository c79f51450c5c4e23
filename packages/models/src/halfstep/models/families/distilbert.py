"""DistilBERT: BERT's layer under other names, with no dropout after attention's output."""

from typing import Any

from torch import Tensor

from halfstep.models.families import bert
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.encoder import Encoder
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.masked_lm import MaskedLm
from halfstep.models.huggingface.modules import activation, norm, rate
from halfstep.models.layers.block import Block


def _read_layer(layer: Any, config: Any) -> list[Block]:
    attention, mlp = layer.attention, layer.ffn
    projections = attention.q_lin, attention.k_lin, attention.v_lin
    return [
        Block(
            inward=linear(*projections),
            mixer=bert.read_attention(attention, attention.n_heads, features(*projections), config),
            outward=linear(attention.out_lin),
            post_norm=norm(layer.sa_layer_norm),
        ),
        Block(
            inward=linear(mlp.lin1),
            mixer=activation(mlp.activation),
            outward=linear(mlp.lin2),
            dropout=rate(mlp.dropout),
            post_norm=norm(layer.output_layer_norm),
        ),
    ]


def _embed(model: Any, arguments: Arguments) -> Tensor:
    # By position, because the names of these arguments differ between versions.
    tokens = arguments.get("input_ids"), arguments.get("inputs_embeds")
    positions = [arguments["position_ids"]] if "position_ids" in arguments else []
    return model.embeddings(*tokens, *positions)  # type: ignore[no-any-return]


def _read_transform(model: Any) -> list[Any]:
    return [
        linear(model.vocab_transform),
        activation(model.activation),
        norm(model.vocab_layer_norm),
    ]


DISTILBERT = Family(
    "distilbert",
    {
        "DistilBertModel": Encoder(
            "BaseModelOutput",
            {"embeddings": "Embeddings"},
            _embed,
            "transformer.layer",
            _read_layer,
        ),
        **{f"DistilBert{name}": head for name, head in bert.HEADS.items()},
        "DistilBertForMaskedLM": MaskedLm(_read_transform, "vocab_projector"),
    },
    (
        *("Transformer", "TransformerBlock", "FFN", "DistilBertSelfAttention"),
        *("MultiHeadSelfAttention", "DistilBertSdpaAttention"),  # as transformers 4 has it
    ),
)
