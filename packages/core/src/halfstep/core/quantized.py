"""Keeps bitsandbytes' 4-bit layers able to pass gradients back."""

from typing import Any

from torch import nn

__all__ = ["keep_4_bit_layers_trainable"]


def keep_4_bit_layers_trainable(model: nn.Module) -> None:
    """Stop these layers from repacking their weights for inference, and undo it where they have.

    On a CPU with AVX512-BF16, their first call in evaluation does that for good. The kernel for
    that layout has no backward, so most adapters would silently stop training.
    """
    layers: list[Any] = [m for m in model.modules() if "support_avx512bf16_for_cpu" in vars(m)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False
        if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
            layer.state_dict()  # which unpacks the weight, but may leave its scales transposed
            state = layer.weight.quant_state
            if state.absmax.dim() == 2:
                state.absmax = state.absmax.T.flatten().float()
