"""Linear layers, each followed by an activation, on torch's matrix products."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Apex's functions take an activation's place in this order.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
}


def mlp_function(bias: int, activation: int, input: Tensor, *params: Tensor) -> Tensor:
    """``params`` are all the weights and then, with ``bias``, all the biases."""
    if activation not in range(len(_ACTIVATIONS)):
        raise ValueError(f"activation must be 0, 1 or 2, got {activation!r}")
    if bias and len(params) % 2:
        raise ValueError(f"each weight needs a bias, but there are {len(params)} tensors")
    layers, activate = len(params) // (2 if bias else 1), list(_ACTIVATIONS.values())[activation]
    for weight, offset in itertools.zip_longest(params[:layers], params[layers:]):
        input = activate(F.linear(input, weight, offset))
    return input


class MlpFunction(torch.autograd.Function):
    """For programs that call its forward and backward from a Function of their own."""

    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *tensors: Tensor) -> Tensor:
        ctx.leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            output = ctx.output = mlp_function(bias, activation, *ctx.leaves)
        return output.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The inner graph lives as long as ctx does.
        return None, None, *torch.autograd.grad(ctx.output, ctx.leaves, grad, retain_graph=True)


class MLP(nn.Module):
    """``MLP([480, 1024, 1])`` has two layers. The activation follows the last one too.

    Args:
        activation: "none", "relu" or "sigmoid".
    """

    def __init__(
        self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu"
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise TypeError(f"activation must be one of {tuple(_ACTIVATIONS)}, got {activation!r}")
        if len(mlp_sizes) < 2 or min(mlp_sizes) < 1:
            raise ValueError(f"mlp_sizes needs two or more sizes above 0, got {mlp_sizes}")
        self.mlp_sizes, self.num_layers = list(mlp_sizes), len(mlp_sizes) - 1
        self.bias, self.activation = int(bool(bias)), list(_ACTIVATIONS).index(activation)
        for index, (inputs, outputs) in enumerate(itertools.pairwise(mlp_sizes)):
            self.register_parameter(f"weight_{index}", nn.Parameter(torch.empty(outputs, inputs)))
            if bias:
                self.register_parameter(f"bias_{index}", nn.Parameter(torch.empty(outputs)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{index}") for index in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{index}") for index in range(self.num_layers * self.bias)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.xavier_normal_(weight)
        for bias in self.biases:
            nn.init.normal_(bias, std=len(bias) ** -0.5)

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, {list(_ACTIVATIONS)[self.activation]}"
