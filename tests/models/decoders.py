"""Tiny language models with random weights."""

import pytest
from torch import nn

transformers = pytest.importorskip("transformers")

WORDS, WIDTH = 53, 24
IS_VERSION_5 = transformers.__version__ >= "5"
_LLAMA = {
    "hidden_size": WIDTH, "intermediate_size": 20, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
}  # fmt: skip
_WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN = {**_LLAMA, **_WINDOWS, "use_sliding_window": True}
_EXPERTS = {**_LLAMA, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_GPT2 = {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 16}
_T5 = {
    "d_model": WIDTH, "d_kv": 8, "d_ff": 20, "num_layers": 1, "num_heads": 2,
    "feed_forward_proj": "gated-gelu",  # one rounding can flip a ReLU, and its whole gradient
}  # fmt: skip
FAMILIES = {
    "llama": ("LlamaForCausalLM", _LLAMA),
    "mistral": ("MistralForCausalLM", {**_LLAMA, "sliding_window": 3}),
    "qwen2": ("Qwen2ForCausalLM", {**_QWEN, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _QWEN),
    "qwen2_moe": ("Qwen2MoeForCausalLM", {**_EXPERTS, "shared_expert_intermediate_size": 8}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _EXPERTS),
    "gemma3": ("Gemma3ForCausalLM", {**_LLAMA, **_WINDOWS, "query_pre_attn_scalar": 12}),
    "gpt2": ("GPT2LMHeadModel", {**_GPT2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "dropout_rate": 0.0, "decoder_start_token_id": 0}),
}
# Before transformers 5, Qwen2's mixture of experts had layers of another design.
DECODERS = [name for name in FAMILIES if name != "t5" and (IS_VERSION_5 or name != "qwen2_moe")]
_RATES = {"gpt2": ("resid_pdrop", "attn_pdrop"), "t5": ("dropout_rate",)}


def one_layer(family, **options):
    sizes = FAMILIES[family][1]
    options |= {name: 1 for name in ("num_hidden_layers", "n_layer") if name in sizes}
    options |= {"layer_types": sizes["layer_types"][:1]} if "layer_types" in sizes else {}
    return build(family, **options)


def build(family, head=None, **options):
    """``head`` is the end of another class's name, such as "Model"."""
    name, sizes = FAMILIES[family]
    if head:
        prefix = "Gemma3Text" if family == "gemma3" else name.split("For")[0].split("LM")[0]
        name = prefix + head
    if family.endswith("moe") and IS_VERSION_5:  # torch has no grouped product in float64
        options.setdefault("experts_implementation", "eager")
    kind = getattr(transformers, name)
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = kind(kind.config_class(**tokens | sizes | options)).train()
    for key, param in model.named_parameters():
        # T5 keeps the scale of its scores in its queries' weights.
        std = 0.2 * _T5["d_kv"] ** -0.5 if key.endswith(".q.weight") else 0.2
        is_factor = param.dim() == 1 and key.endswith("weight") and family != "gemma3"
        nn.init.normal_(param, mean=float(is_factor), std=std)
    return model


def tiny(name, dropout=0.0, **options):
    """By the name of its class, as for an encoder."""
    family = next(family for family, (own, _) in FAMILIES.items() if own == name)
    rates = dict.fromkeys(_RATES.get(family, ["attention_dropout"]), dropout)
    return build(family, **rates, **options)
