"""Qwen2 and Qwen3, whose layers are Llama's. Qwen3 has norms on its queries and keys."""

from halfstep.models.families.llama import by_layer_type, in_every_layer, like_llama

_EXPERTS = ("SparseMoeBlock", "Experts", "TopKRouter")

QWEN2 = like_llama("qwen2", "Qwen2", by_layer_type)
QWEN3 = like_llama("qwen3", "Qwen3", by_layer_type)
QWEN2_MOE = like_llama("qwen2_moe", "Qwen2Moe", by_layer_type, _EXPERTS)
QWEN3_MOE = like_llama("qwen3_moe", "Qwen3Moe", in_every_layer, _EXPERTS)
