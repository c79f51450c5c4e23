"""BERT, whose layers RoBERTa and ELECTRA share."""

import dataclasses
from typing import Any

from torch import Tensor

from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.encoder import Encoder
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.heads import Head, Rows
from halfstep.models.huggingface.linears import features, linear
from halfstep.models.huggingface.masked_lm import MaskedLm
from halfstep.models.huggingface.modules import activation, attention_of, norm, rate
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.block import Block
from halfstep.models.layers.refusal import CannotFuse


def read_layer(layer: Any, config: Any) -> list[Block]:
    attention, attended = layer.attention.self, layer.attention.output
    projections = attention.query, attention.key, attention.value
    heads = attention.num_attention_heads
    return [
        Block(
            inward=linear(*projections),
            mixer=read_attention(attention, heads, features(*projections), config),
            outward=linear(attended.dense),
            dropout=rate(attended.dropout),
            post_norm=norm(attended.LayerNorm),
        ),
        read_feed_forward(layer),
    ]


def read_feed_forward(layer: Any) -> Block:
    return Block(
        inward=linear(layer.intermediate.dense),
        mixer=activation(layer.intermediate.intermediate_act_fn),
        outward=linear(layer.output.dense),
        dropout=rate(layer.output.dropout),
        post_norm=norm(layer.output.LayerNorm),
    )


def read_attention(module: Any, heads: int, width: int, config: Any) -> Attention:
    if getattr(module, "position_embedding_type", "absolute") != "absolute":
        raise CannotFuse(f"its position embeddings are {module.position_embedding_type}")
    if getattr(module, "is_causal", False) or getattr(module, "is_decoder", False):
        raise CannotFuse("it is a decoder")
    size = getattr(module, "attention_head_size", width // heads)
    if width != heads * size or getattr(module, "scaling", size**-0.5) != size**-0.5:
        raise CannotFuse("its attention has been resized or rescaled")
    p = rate(module.dropout)
    if type(module).__name__.endswith(("SdpaSelfAttention", "SdpaAttention")):
        p = module.dropout_prob * module.training  # as transformers 4 has it
    elif hasattr(module, "scaling"):  # transformers 5 goes by this module's mode
        p = module.dropout.p * module.training
    return Attention(heads, p, is_eager=attention_of(config) == "eager")


def embed(model: Any, arguments: Arguments) -> Tensor:
    names = "input_ids", "inputs_embeds", "token_type_ids", "position_ids"
    return model.embeddings(**{name: arguments.get(name) for name in names})  # type: ignore[no-any-return]


def read_transform(model: Any) -> list[Any]:
    transform = model.cls.predictions.transform
    return [
        linear(transform.dense),
        activation(transform.transform_act_fn),
        norm(transform.LayerNorm),
    ]


ENCODER = Encoder(
    "BaseModelOutputWithPoolingAndCrossAttentions",
    {"embeddings": "BertEmbeddings"},
    embed,
    "encoder.layer",
    read_layer,
)
HEADS = {
    "ForSequenceClassification": Head(Rows.FIRST),
    "ForMultipleChoice": Head(Rows.FIRST),
    "ForTokenClassification": Head(Rows.LABELLED, per_token=("dropout", "classifier")),
    "ForQuestionAnswering": Head(Rows.ALL),  # its softmax runs over the padding too
}
LAYER_CLASSES = (
    "Encoder", "Layer", "Attention", "SelfAttention", "SdpaSelfAttention", "SelfOutput",
    "Intermediate", "Output",
)  # fmt: skip
_HEAD_CLASSES = (
    "Pooler", "OnlyMLMHead", "OnlyNSPHead", "PreTrainingHeads", "LMPredictionHead",
    "PredictionHeadTransform",
)  # fmt: skip
_MASKED_LM = MaskedLm(read_transform, "cls.predictions.decoder")

BERT = Family(
    "bert",
    {
        "BertModel": ENCODER,
        **{f"Bert{name}": head for name, head in HEADS.items()},
        "BertForNextSentencePrediction": Head(Rows.FIRST),
        "BertForMaskedLM": _MASKED_LM,
        "BertForPreTraining": dataclasses.replace(_MASKED_LM, next_sentence="cls.seq_relationship"),
    },
    tuple(f"Bert{name}" for name in (*LAYER_CLASSES, *_HEAD_CLASSES)),
)
