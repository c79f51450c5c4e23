"""One file for each family of models. docs/families.md says how to add one."""

from halfstep.models.families import (
    bart,
    bert,
    deberta_v2,
    dinov2,
    distilbert,
    electra,
    gemma3,
    gpt2,
    llama,
    modernbert,
    mpnet,
    qwen,
    roberta,
    t5,
    vit,
    whisper,
)
from halfstep.models.huggingface.guards import CONV1D
from halfstep.models.huggingface.known_code import SHARED_CLASSIFIER
from halfstep.models.huggingface.losses import LOSSES
from halfstep.models.huggingface.modules import ACTIVATIONS

FAMILIES = (
    bert.BERT, roberta.ROBERTA, roberta.XLM_ROBERTA, electra.ELECTRA, distilbert.DISTILBERT,
    modernbert.MODERNBERT, mpnet.MPNET, deberta_v2.DEBERTA_V2, vit.VIT, dinov2.DINOV2,
    t5.T5, t5.MT5, bart.BART, bart.MBART, bart.MARIAN, whisper.WHISPER,
    llama.LLAMA, llama.MISTRAL, qwen.QWEN2, qwen.QWEN3, qwen.QWEN2_MOE, qwen.QWEN3_MOE,
    gemma3.GEMMA3, gpt2.GPT2,
)  # fmt: skip

# By the full name of the class.
FUSIONS = {
    family.qualified(name): fusion for family in FAMILIES for name, fusion in family.fusions.items()
}
# Every class and function of transformers whose code the fused forwards rely on.
KNOWN_NAMES = {
    *ACTIVATIONS, *LOSSES, CONV1D, SHARED_CLASSIFIER,
    *(name for each in FAMILIES for name in each.known_names()),
}  # fmt: skip
