"""A layer norm or an RMS norm, as a part of a block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.tensors import HALF_DTYPES, in_memory, widened
from halfstep.normalization.op import NORM, Operands, plan_norm


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool = True  # False for RMS norm, which has no bias
    narrows: bool = False  # whether a 16-bit weight sets the output's dtype, as in T5
    adds_one: bool = False  # whether it multiplies by ``1 + weight``, as Gemma's does

    @property
    def factors(self) -> Tensor:
        """What it multiplies by. A bound part is given these in place of the weight."""
        return widened(self.weight) + 1 if self.adds_one else self.weight

    def __call__(self, input: Tensor) -> Tensor:
        """The norm of each row of a matrix, in its dtype."""
        with outside_modes():
            output, dtype = NORM(self.operands(input)), self.weight.dtype
            return output.to(dtype) if self.narrows and dtype in HALF_DTYPES else output

    def takes(self, input: Tensor) -> bool:
        """Whether the parameters fit this matrix."""
        (weight, bias), shape, device = self[:2], input.shape[1:], input.device
        if bias is not None and (bias.shape != shape or bias.device != device):
            return False
        return weight.shape == shape != (0,) and weight.device == device

    def operands(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        seed: Tensor | None = None,
        p: float = 0.0,
    ) -> Operands:
        """The norm op's operands, for ``dropout(input) + residual``."""
        weight, (bias, eps, centered) = self.factors, self[1:4]
        if not self.takes(input):
            raise ValueError(
                f"a layer's output has {input.shape[1]} features on {input.device}, which its norm "
                f"does not: its weight has shape {tuple(weight.shape)} on {weight.device}"
            )
        residual = None if residual is None else in_memory(residual)
        bias = None if bias is None else in_memory(bias)
        return Operands(
            in_memory(input),
            residual,
            in_memory(weight),
            bias,
            seed,
            input.shape[1],
            eps,
            p,
            centered,
        )


class BoundRowNorm:
    """A norm with no residual, on matrices like ``like``. It only allocates and launches."""

    def __init__(self, norm: Norm, like: Tensor) -> None:
        self._plan = plan_norm(norm.operands(like))

    def forward(self, input: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """The output, and what to save."""
        weight, bias = (*parameters, None)[:2]
        output, stats, _ = self._plan.forward(input, None, weight, bias, None)
        return output, (input, stats)

    def backward(
        self, saved: Any, parameters: Sequence[Tensor], grad: Tensor, wanted: Sequence[bool]
    ) -> tuple[Any, ...]:
        """The gradients of the input and of each parameter."""
        (input, stats), (weight, bias) = saved, (*parameters, None)[:2]
        grads = self._plan.backward(input, None, weight, bias, None, stats, grad, None, wanted)
        return grads[0], *grads[2 : 2 + len(parameters)]
