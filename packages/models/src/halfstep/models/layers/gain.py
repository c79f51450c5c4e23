"""Adds a block's branch to the stream, after a learned gain for each feature (LayerScale)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.tensors import sum_dtype
from halfstep.models.ops.add import plan_add
from halfstep.models.ops.masks import masks_for


class BoundGainAdd:
    """``stream + dropout(branch) * gain``, with the interface of ``residual.BoundAdd``."""

    def __init__(self, branch: Tensor, p: float) -> None:
        self._drop = plan_add(branch, None, branch.dtype, p, masks_for(branch)) if p else None

    @staticmethod
    def bind(gain: Tensor, branch: Tensor, stream: Tensor, p: float) -> "BoundGainAdd | None":
        """None if the gain does not fit, or if the sum would be wider than the stream."""
        dtype = torch.promote_types(torch.promote_types(gain.dtype, branch.dtype), stream.dtype)
        fits = gain.shape == stream.shape[1:] and gain.device == stream.device
        return BoundGainAdd(branch, p) if fits and dtype == stream.dtype else None

    def forward(
        self, branch: Tensor, stream: Tensor, parameters: Sequence[Tensor], seed: Tensor | None
    ) -> tuple[Tensor, tuple[Tensor]]:
        if self._drop:
            branch = self._drop(branch, None, seed)
        return torch.addcmul(stream, branch, *parameters), (branch,)

    def backward(
        self,
        saved: Sequence[Tensor],
        parameters: Sequence[Tensor],
        seed: Tensor | None,
        grad: Tensor,
        wanted: Sequence[bool],
    ) -> tuple[Any, ...]:
        """The gradients of the branch, of the stream and of the gain."""
        (branch,), (gain,), grad_gain = saved, parameters, None
        grad_branch = torch.mul(grad, gain, out=torch.empty_like(branch))
        if wanted[0]:  # in fp32: the product of a scaled gradient and a branch may overflow fp16
            grad_gain = (grad.to(sum_dtype(grad)) * branch).sum(0)
        return self._drop(grad_branch, None, seed) if self._drop else grad_branch, grad, grad_gain
