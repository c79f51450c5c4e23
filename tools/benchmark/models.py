"""The models and batches whose whole steps are measured. A new one takes a line in ``STEPS``."""

import copy
import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers

from tools.benchmark.batches import Lengths, cola, documents, log_normal, pairs, unpadded

# What the families' configurations call each size.
_NAMES = {
    "width": ("hidden_size", "d_model", "d_kv", "pooler_hidden_size", "n_embd", "head_dim"),
    "inner": ("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "n_inner"),
    "heads": (
        "num_attention_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads",
        "num_key_value_heads", "n_head",
    ),
    "layers": (
        "num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers",
        "n_layer",
    ),
    "words": ("vocab_size",),
    "positions": ("max_position_embeddings", "max_target_positions", "n_positions"),
    "audio_positions": ("max_source_positions",),
    "buckets": ("position_buckets",),
    "pixels": ("image_size",),
    "audio_bins": ("num_mel_bins",),
}  # fmt: skip


class Model(NamedTuple):
    name: str
    head: str  # a class of transformers
    config: Mapping[str, Any]  # where the released model differs from its class's defaults
    lora: tuple[str, ...] = ()  # the linear layers that get adapters; all else is then frozen

    def with_config(self, **changes: Any) -> "Model":
        return self._replace(config={**self.config, **changes})

    def resized(self, **sizes: int) -> "Model":
        """Change sizes by their keys in ``_NAMES``. A width is for one head."""
        known = self.configuration().to_dict()
        sizes |= {"heads": 1} if "width" in sizes else {}
        changes = {name: size for key, size in sizes.items() for name in _NAMES[key]}
        if "words" in sizes:
            changes |= {name: 0 for name in known if name.endswith("_token_id")}
        return self.with_config(**{name: changes[name] for name in changes.keys() & known})

    def configuration(self) -> Any:
        return getattr(transformers, self.head).config_class(**self.config)

    def build(self) -> Any:
        """A new model in training mode. Its random weights are the same each time."""
        return copy.deepcopy(
            _initialised(self.head, json.dumps(self.config, sort_keys=True), self.lora)
        )


@functools.lru_cache(1)  # copying the weights is much quicker than drawing them
def _initialised(head: str, config: str, lora: tuple[str, ...]) -> Any:
    torch.manual_seed(0)
    kind = getattr(transformers, head)
    model = kind(kind.config_class(**json.loads(config)))
    if json.loads(config).get("tie_word_embeddings") is False:
        # transformers 5 ties a new T5's head whatever this says, but not one that it loads.
        head_weight = torch.randn_like(model.lm_head.weight) / model.lm_head.in_features**0.5
        model.lm_head.weight = torch.nn.Parameter(head_weight)
    if lora:
        import peft

        task = "SEQ_CLS" if head.endswith("SequenceClassification") else None  # its head trains too
        adapters = peft.LoraConfig(task_type=task, r=8, lora_dropout=0.1, target_modules=list(lora))
        model = peft.get_peft_model(model, adapters)
    return model.train()


class Step(NamedTuple):
    model: Model
    size: str
    lengths: Lengths
    gpu_only: bool = False  # a CPU would take too long
    is_packed: bool = False  # the lengths are those of documents that share one row


BERT = Model("BERT-base", "BertForSequenceClassification", {"vocab_size": 28996})
BERT_LORA = BERT._replace(name="BERT-base with LoRA", lora=("query", "value"))
BERT_MLM = BERT._replace(name="BERT-base as a masked LM", head="BertForMaskedLM")
XLM_R = Model("XLM-R base", "XLMRobertaForSequenceClassification", {"vocab_size": 250002})
MODERNBERT = Model(
    "ModernBERT-base", "ModernBertForSequenceClassification", {"classifier_pooling": "mean"}
)
MPNET = Model("MPNet-base", "MPNetForSequenceClassification", {})
DEBERTA = Model(
    "DeBERTa-v3-base",
    "DebertaV2ForSequenceClassification",
    dict(hidden_size=768, num_hidden_layers=12, num_attention_heads=12, intermediate_size=3072)
    | dict(relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=256)
    | dict(share_att_key=True, norm_rel_ebd="layer_norm", position_biased_input=False),
)
VIT = Model("ViT-base", "ViTForImageClassification", {})
FLAN_T5 = Model(
    "flan-t5-small",
    "T5ForConditionalGeneration",
    dict(num_layers=8, num_heads=6, d_ff=1024, feed_forward_proj="gated-gelu")
    | dict(tie_word_embeddings=False, decoder_start_token_id=0),
)
BART = Model(
    "BART-base",
    "BartForConditionalGeneration",
    dict(d_model=768, attention_dropout=0.1, activation_dropout=0.1)
    | dict(encoder_layers=6, encoder_attention_heads=12, encoder_ffn_dim=3072)
    | dict(decoder_layers=6, decoder_attention_heads=12, decoder_ffn_dim=3072),
)
WHISPER = Model("whisper-tiny", "WhisperForConditionalGeneration", {})
# Trainers turn the cache off.
SMOLLM2 = Model(
    "SmolLM2-135M",
    "LlamaForCausalLM",
    dict(hidden_size=576, intermediate_size=1536, num_hidden_layers=30, vocab_size=49152)
    | dict(num_attention_heads=9, num_key_value_heads=3, max_position_embeddings=8192)
    | dict(tie_word_embeddings=True, pad_token_id=0, use_cache=False),
)
SMOLLM2_LORA = SMOLLM2._replace(
    name="SmolLM2-135M with LoRA",
    lora=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
)
GPT2 = Model("GPT-2", "GPT2LMHeadModel", dict(pad_token_id=0, use_cache=False))
GEMMA3 = Model(
    "Gemma 3 270M",
    "Gemma3ForCausalLM",
    dict(hidden_size=640, intermediate_size=2048, num_hidden_layers=18, vocab_size=262144)
    | dict(num_attention_heads=4, num_key_value_heads=1, sliding_window=512, use_cache=False),
)
# Trained in full, each contender would hold 5 GB.
GEMMA3_LORA = GEMMA3._replace(name="Gemma 3 270M with LoRA", lora=SMOLLM2_LORA.lora)
QWEN3_LORA = Model(
    "Qwen3-0.6B with LoRA",
    "Qwen3ForCausalLM",
    dict(hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16)
    | dict(num_key_value_heads=8, tie_word_embeddings=True, pad_token_id=0, use_cache=False),
    SMOLLM2_LORA.lora,
)

STEPS = [
    Step(BERT, "CoLA, 32", cola(32)),
    Step(SMOLLM2, "8 x 64", log_normal(8, 64)),
    Step(SMOLLM2_LORA, "8 x 64", log_normal(8, 64)),
    Step(SMOLLM2, "1 x 1,024, packed", documents(1024, 256), is_packed=True),
    Step(GPT2, "8 x 64", log_normal(8, 64)),
    Step(GEMMA3_LORA, "4 x 64", log_normal(4, 64)),
    Step(QWEN3_LORA, "4 x 64", log_normal(4, 64)),
    Step(BERT, "32 x 16", log_normal(32, 16)),
    Step(BERT_LORA, "32 x 16", log_normal(32, 16)),
    Step(XLM_R, "32 x 16", log_normal(32, 16)),
    Step(MODERNBERT, "32 x 16", log_normal(32, 16)),
    Step(MPNET, "32 x 16", log_normal(32, 16)),
    Step(DEBERTA, "32 x 16", log_normal(32, 16)),
    Step(VIT, "4 images", unpadded(4, 197)),
    Step(BERT, "32 x 18, no padding", unpadded(32, 18)),
    Step(BERT_MLM, "8 x 128, no padding", unpadded(8, 128)),
    Step(FLAN_T5, "16 x 32, to 24", pairs(16, 32, 24)),
    Step(BART, "16 x 32, to 24", pairs(16, 32, 24)),
    Step(WHISPER, "4 clips, to 24", log_normal(4, 24)[:1]),  # the clips decide its time
    Step(BERT, "32 x 128, no padding", unpadded(32, 128), gpu_only=True),
    Step(MODERNBERT, "32 x 128", log_normal(32, 128), gpu_only=True),
    Step(DEBERTA, "32 x 128", log_normal(32, 128), gpu_only=True),
]
