"""RoBERTa and XLM-RoBERTa, which differ only in their names."""

import dataclasses
from typing import Any

from halfstep.models.families import bert
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.heads import Head, first_by_classifier
from halfstep.models.huggingface.linears import linear
from halfstep.models.huggingface.masked_lm import MaskedLm
from halfstep.models.huggingface.modules import norm
from halfstep.models.layers.activation import Activation


def _read_transform(model: Any) -> list[Any]:
    return [linear(model.lm_head.dense), Activation("gelu"), norm(model.lm_head.layer_norm)]


HEADS: dict[str, Any] = {
    **bert.HEADS,
    "ForSequenceClassification": Head(first_by_classifier),
    "ForMaskedLM": MaskedLm(_read_transform, "lm_head.decoder"),
}


def _family(package: str, prefix: str) -> Family:
    encoder = dataclasses.replace(bert.ENCODER, called={"embeddings": f"{prefix}Embeddings"})
    fusions = {"Model": encoder, **HEADS}
    parts = *bert.LAYER_CLASSES, "Pooler", "LMHead", "ClassificationHead"
    return Family(
        package,
        {prefix + name: fusion for name, fusion in fusions.items()},
        tuple(prefix + name for name in parts),
    )


ROBERTA = _family("roberta", "Roberta")
XLM_ROBERTA = _family("xlm_roberta", "XLMRoberta")
