"""Attention with dropout on a CPU's PyTorch path, outside autograd.

It computes what ``padded_attention`` does, in fewer ops, and keeps no fp32 copy of its input.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.dropout import keep_rule
from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.models._encoders.cpu_draws import cpu_draws
from halfstep.models._encoders.packing import Grid


class CpuAttention(NamedTuple):
    grid: Grid
    heads: int
    p: float

    def forward(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the weights before dropout, and which of them were dropped."""
        least, scale = keep_rule(self.p)
        with without_autocast(qkv.device):
            query, key, value = self._in_lines(qkv, 3)
            scores = (query @ key.mT).mul_(query.shape[-1] ** -0.5)
            if self.grid.mask is not None:
                scores += torch.where(self.grid.mask, 0.0, -torch.inf)
            weights, dropped = scores.softmax(-1), cpu_draws(scores.shape) < least
            output = (weights.masked_fill(dropped, 0) @ value).mul_(scale)
        return self._packed([output.to(qkv.dtype)]), weights, dropped

    def backward(self, qkv: Tensor, weights: Tensor, dropped: Tensor, grad: Tensor) -> Tensor:
        with without_autocast(qkv.device):
            query, key, value = self._in_lines(qkv, 3)
            grad = self._in_lines(grad, 1)[0].mul_(keep_rule(self.p)[1])
            if (sources := self.grid.packed.inverse) is not None:
                # An empty place holds a copy of a row, whose gradient must not count twice.
                grad *= (sources >= 0).view(self.grid.lines, 1, -1, 1)
            kept = weights.masked_fill(dropped, 0)
            terms = (grad @ value.mT).mul_(kept)
            grad_scores = terms.addcmul_(weights, terms.sum(-1, keepdim=True), value=-1)
            grad_scores *= query.shape[-1] ** -0.5
            factors = (grad_scores, key), (grad_scores.mT, query), (kept.mT, grad)
            return self._packed([(left @ right).to(qkv.dtype) for left, right in factors])

    def _in_lines(self, rows: Tensor, parts: int) -> Tensor:
        """A widened copy, as [parts, lines, heads, longest, size]. Empty places repeat row 0."""
        if (sources := self.grid.packed.inverse) is not None:
            rows = rows.index_select(0, sources.clamp(min=0))
        lines = rows.unflatten(0, (self.grid.lines, -1)).unflatten(2, (parts, self.heads, -1))
        copy: Tensor = lines.permute(2, 0, 3, 1, 4).clone(memory_format=torch.contiguous_format)
        return copy.to(sum_dtype(copy))

    def _packed(self, parts: list[Tensor]) -> Tensor:
        rows = torch.cat([part.transpose(1, 2) for part in parts], 2).flatten(2).flatten(0, 1)
        taken = self.grid.packed.taken
        return rows.contiguous() if taken is None else rows.index_select(0, taken)
