"""Sums a head's weight and bias gradients over chunks whose rows each have their own factor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.op import Tensors
from halfstep.xentropy._head import head_for


class LayerGradients:
    """The sums are in at least fp32. ``wanted`` says which of the two to take."""

    def __init__(self, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool]) -> None:
        self._layer = weight, bias
        self._wanted = wanted
        self.clear()

    def clear(self) -> None:
        self._sums: list[Tensor | None] = [None, None]
        self._unit: Tensor | None = None  # in fp16, what the factors so far were divided by

    def add(self, grad_logits: Tensor, rows: Tensor, factors: Tensor) -> None:
        """The factors go into ``rows``, which has far fewer columns than the logits."""
        if rows.dtype == torch.float16:
            factors = self._within_one(factors)
        factors = factors[:, None]
        for index, scaled in enumerate((rows * factors, factors)):
            if self._wanted[index]:
                operands = grad_logits, scaled.to(rows.dtype), self._sums[index]
                self._sums[index] = head_for(rows).weight_gradient(*operands)

    def times(self, factor: Tensor | None) -> Tensors:
        """The two gradients, multiplied in place, and only then rounded to the layer's dtypes."""
        if self._unit is not None:
            factor = self._unit if factor is None else factor * self._unit
        grads: list[Tensor | None] = []
        for like, total, is_wanted in zip(self._layer, self._sums, self._wanted, strict=True):
            if like is None or total is None:
                grads.append(torch.zeros_like(like) if is_wanted and like is not None else None)
            else:
                total = total if factor is None else total.mul_(factor)
                grads.append(total[: len(like)].view(like.shape).to(like.dtype))
        self.clear()
        return grads

    def _within_one(self, factors: Tensor) -> Tensor:
        """Divide by the largest factor so far, so that fp16 neither overflows nor underflows."""
        unit = factors.abs().max().clamp(min=1e-30)
        if self._unit is not None:
            unit = unit.maximum(self._unit)
            for total in self._sums:
                if total is not None:
                    total.mul_(self._unit / unit)
        self._unit = unit
        return factors / unit
