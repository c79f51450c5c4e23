"""Layer norm over the last dimension, of any width. The output has the weight's dtype."""

import torch
from torch import Tensor, nn

from apex._autocast_utils import _cast_if_autocast_enabled
from apex.normalization.fused_layer_norm import mixed_dtype_fused_layer_norm_affine


class FastLayerNormFN:
    """Used through ``apply``, as an autograd Function is. Megatron reads forward's signature."""

    @staticmethod
    def forward(
        x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        return mixed_dtype_fused_layer_norm_affine(
            x, gamma, beta, gamma.shape, epsilon, memory_efficient
        )

    apply = forward


def _fast_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False
) -> Tensor:
    """Layer norm whose output, under autocast, has autocast's dtype."""
    return FastLayerNormFN.apply(
        *_cast_if_autocast_enabled(x, weight, bias, epsilon, memory_efficient)
    )


class FastLayerNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon, self.memory_efficient = eps, memory_efficient
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.bias = nn.Parameter(torch.zeros(hidden_size))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _fast_layer_norm(x, self.weight, self.bias, self.epsilon, self.memory_efficient)
