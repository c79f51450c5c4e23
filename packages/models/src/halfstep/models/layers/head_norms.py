"""Norms on the queries and the keys, as a part between a block's linear layer and its attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.tensors import in_memory
from halfstep.core.torch_private import count_dispatch_modes
from halfstep.models.layers.norm import Norm
from halfstep.models.ops.head_norms import HEAD_NORMS, HeadNormOperands, bind_head_norms


class HeadNorms(NamedTuple):
    """An RMS norm over each query head, and another over each key head. The values pass through.

    A row is ``heads`` query heads, then ``kv_heads`` key heads and as many value heads.
    """

    query: Norm
    key: Norm
    heads: int
    kv_heads: int

    def __call__(self, qkv: Tensor) -> Tensor:
        if self.query.centered or self.key.centered:
            raise ValueError("the norms on queries and keys must be RMS norms")
        if not self.takes(qkv):
            shapes = " and ".join(str(tuple(norm.weight.shape)) for norm in self[:2])
            raise ValueError(
                f"{qkv.shape[1]} features on {qkv.device} are no {self.heads} + 2 * "
                f"{self.kv_heads} heads for norms of shapes {shapes} on {self.query.weight.device}"
            )
        with outside_modes():
            return HEAD_NORMS(self._operands(qkv))

    def bind(self, like: Tensor) -> "_Bound | None":
        if not self.takes(like):
            return None
        with torch.no_grad():
            return _Bound(self._operands(like), self.query.factors.dtype != self.key.factors.dtype)

    def takes(self, qkv: Tensor) -> bool:
        size, rest = divmod(qkv.shape[1], self.heads + 2 * self.kv_heads)
        head = qkv[:0, :size]
        return not rest and all(norm.takes(head) and not norm.centered for norm in self[:2])

    def _operands(self, qkv: Tensor) -> HeadNormOperands:
        query, key = map(in_memory, _alike(self.query.factors, self.key.factors))
        return HeadNormOperands(in_memory(qkv), query, key, *self[2:], self.query.eps, self.key.eps)


def _alike(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(query.dtype, key.dtype)
    return query.to(dtype), key.to(dtype)


class _Bound:
    """Works in place. ``factors`` are the two norms' ``Norm.factors``."""

    def __init__(self, like: HeadNormOperands, has_two_dtypes: bool) -> None:
        self._norms, self._has_two_dtypes = bind_head_norms(like), has_two_dtypes

    def forward(self, qkv: Tensor, factors: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor]]:
        factors = _alike(*factors) if self._has_two_dtypes else factors
        if not count_dispatch_modes():
            return qkv, (self._norms.forward(qkv, factors),)
        # Selective checkpointing may have kept this very tensor.
        inputs = self._norms.forward(copy := qkv.clone(), factors)
        torch.autograd.graph.increment_version((copy, inputs))  # which a kernel does not do
        return copy, (inputs,)

    def backward(
        self,
        saved: Sequence[Tensor],
        factors: Sequence[Tensor],
        grad: Tensor,
        wanted: Sequence[bool],
    ) -> tuple[Any, ...]:
        """The gradients of qkv, and of the two factors."""
        factors = _alike(*factors) if self._has_two_dtypes else factors
        return grad, *self._norms.backward(saved[0], factors, grad, wanted)
