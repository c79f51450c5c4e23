"""ELECTRA's discriminator and generator."""

from typing import Any

from torch import Tensor

from halfstep.models.families import bert
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.encoder import Encoder
from halfstep.models.huggingface.family import Family
from halfstep.models.huggingface.heads import Head, Rows, first_by_classifier
from halfstep.models.huggingface.linears import linear
from halfstep.models.huggingface.masked_lm import MaskedLm
from halfstep.models.huggingface.modules import activation, norm


def _embed(model: Any, arguments: Arguments) -> Tensor:
    embedded = bert.embed(model, arguments)
    return model.embeddings_project(embedded) if hasattr(model, "embeddings_project") else embedded


def _summarised(model: Any) -> Rows:
    is_first = getattr(model.sequence_summary, "summary_type", None) == "first"
    return Rows.FIRST if is_first else Rows.ALL


def _read_transform(model: Any) -> list[Any]:
    head = model.generator_predictions
    return [linear(head.dense), activation(head.activation), norm(head.LayerNorm)]


_OUTPUT = "BaseModelOutputWithPastAndCrossAttentions"
_HEAD_CLASSES = (
    "ClassificationHead", "SequenceSummary", "DiscriminatorPredictions", "GeneratorPredictions",
)  # fmt: skip

ELECTRA = Family(
    "electra",
    {
        "ElectraModel": Encoder(
            _OUTPUT, {"embeddings": "ElectraEmbeddings"}, _embed, "encoder.layer", bert.read_layer
        ),
        **{f"Electra{name}": head for name, head in bert.HEADS.items()},
        "ElectraForSequenceClassification": Head(first_by_classifier),
        "ElectraForMultipleChoice": Head(_summarised),
        # Its loss leaves out what the mask does.
        "ElectraForPreTraining": Head(Rows.TOKENS, per_token=("discriminator_predictions",)),
        "ElectraForMaskedLM": MaskedLm(_read_transform, "generator_lm_head"),
    },
    tuple(f"Electra{name}" for name in (*bert.LAYER_CLASSES, *_HEAD_CLASSES)),
)
