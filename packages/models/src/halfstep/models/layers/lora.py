"""Linear layers with low-rank adapters (LoRA; Hu et al., 2021).

The adapters of layers that read one input run as one: their first matrices are stacked, and their
second ones are blocks of a matrix that is zero elsewhere. That takes two products for any number.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.tensors import moved, sum_dtype
from halfstep.core.torch_private import count_dispatch_modes
from halfstep.models.layers.parts import Dropout
from halfstep.models.ops.add import dropout_add, plan_add
from halfstep.models.ops.linear import Linear, linear
from halfstep.models.ops.masks import Kept, masks_for
from halfstep.models.ops.product import product_dtype, products_for


class Adapter(NamedTuple):
    """Adds ``scale * up(down(dropout(input)))`` to a layer's outputs from column ``start`` on."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    start: int
    scale: float
    p: float


class Adapted(NamedTuple):
    """The output has the base's dtype. Without autocast, adapters compute in their own."""

    base: Linear
    adapters: Sequence[Adapter]

    def __call__(
        self, input: Tensor, seeds: Sequence[Any] | None = None, masks: Kept | None = None
    ) -> Tensor:
        """``seeds`` has one for each adapter. By default they come from torch's generator."""
        output = self.base(input)
        with outside_modes():
            for index, (down, up, start, scale, p) in enumerate(self.adapters):
                own = input.to(product_dtype(down))
                own = dropout_add(own, None, seeds[index], p, masks) if seeds else Dropout(p)(own)
                added = linear(linear(own, down) * scale, up)
                if others := output.shape[1] - len(up):
                    added = F.pad(added, (start, others - start))
                output = (output + added).to(output.dtype)
        return output

    def bind(self, like: Tensor) -> "BoundAdapters | None":
        """For inputs like this one. None if the adapters do not fit it, or differ in dtype."""
        width = sum(map(len, self.base.matrices))
        tensors = [tensor for each in self.adapters for tensor in each[:2]]
        fits = all(
            down.shape[1:] == like.shape[1:]
            and up.shape[1:] == down.shape[:1] != (0,)
            and start + len(up) <= width
            for down, up, start, *_ in self.adapters
        )
        if not fits or {(t.dtype, t.device) for t in tensors} != {(tensors[0].dtype, like.device)}:
            return None
        return BoundAdapters(self.adapters, like.to(product_dtype(tensors[0])), width)


class BoundAdapters:
    """Only allocates and launches. ``parameters`` are each adapter's two matrices, in turn."""

    def __init__(self, adapters: Sequence[Adapter], like: Tensor, width: int) -> None:
        self._products, self._dtype = products_for(like), like.dtype
        self._ranks = ranks = [len(each.down) for each in adapters]
        self._shape, ends = (sum(ranks), width), itertools.accumulate(ranks, initial=0)
        # Where each `up` lies in the [all ranks, outputs] matrix.
        self._blocks = [
            (slice(*own), slice(each.start, each.start + len(each.up)))
            for each, own in zip(adapters, itertools.pairwise(ends), strict=True)
        ]
        self._is_whole = self._blocks == [tuple(slice(0, size) for size in self._shape)]
        scales = [each.scale for each in adapters for _ in range(len(each.down))]
        self._scale: Any = scales[0]
        if len({*scales}) > 1:
            with torch.inference_mode(False):
                on_host = torch.tensor(scales, dtype=sum_dtype(like), device="cpu")
                self._scale = moved(on_host, like.device)
        # With dropout, each adapter has an input of its own.
        self._drops: list[Any] = []
        if any(each.p for each in adapters):
            masks = masks_for(like)
            self._drops = [plan_add(like, None, like.dtype, each.p, masks) for each in adapters]

    def forward(
        self, input: Tensor, output: Tensor, parameters: Sequence[Tensor], seeds: Sequence[Any]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Add to ``output``. Returns the sum, and what to save."""
        if count_dispatch_modes():  # selective checkpointing may have kept this very tensor
            output = output.clone()
        products, input, (up, *downs) = self._products, input.to(self._dtype), self._of(parameters)
        if self._drops:
            lows = [
                products.output(drop(input, None, seed), [down], ())
                for drop, seed, down in zip(self._drops, seeds, downs, strict=True)
            ]
            low = torch.cat(lows, 1) if lows[1:] else lows[0]
        else:
            low = products.output(input, downs, ())
        self._add_product(output, low := self._scaled(low), [up])
        return output, (low, up, *downs) if products.keeps_copies else (low,)

    def backward(
        self,
        saved: Sequence[Tensor],
        grad: Tensor,
        total: Tensor | None,
        parameters: Sequence[Tensor],
        seeds: Sequence[Any],
    ) -> tuple[Tensor | None, Sequence[Tensor]]:
        """The input's gradient, added to ``total`` unless that is None; and each low rank's."""
        products, (up, *downs) = self._products, saved[1:] or self._of(parameters)
        grad_low = self._scaled(products.output(grad.to(self._dtype), [up], ()))
        if not self._drops:
            if total is not None:
                self._add_product(total, grad_low, downs)
            return total, [grad_low]
        pieces = [each.contiguous() for each in grad_low.split_with_sizes(self._ranks, 1)]
        if total is not None:
            dtype, total = total.dtype, total.to(self._dtype)
            for drop, seed, down, piece in zip(self._drops, seeds, downs, pieces, strict=True):
                total = drop(products.input_gradient(piece, [down]), total, seed)
            total = total.to(dtype)
        return total, pieces

    def gradients(
        self,
        saved: Sequence[Tensor],
        grad: Tensor,
        grad_lows: Sequence[Tensor],
        input: Tensor,
        seeds: Sequence[Any],
        dtype: torch.dtype,
    ) -> list[Tensor]:
        """Those of the parameters, which have this ``dtype``."""
        product, input = self._products.weight_gradient, input.to(self._dtype)
        whole = product(grad.to(self._dtype), saved[0], dtype)
        ups = [whole] if self._is_whole else [whole[own[::-1]] for own in self._blocks]
        downs: Sequence[Tensor]
        if self._drops:
            triples = zip(self._drops, seeds, grad_lows, strict=True)
            downs = [product(low, drop(input, None, seed), dtype) for drop, seed, low in triples]
        else:
            downs = [product(grad_lows[0], input, dtype)]
            downs = downs[0].split_with_sizes(self._ranks) if ups[1:] else downs
        return [each for pair in zip(downs, ups, strict=True) for each in pair]

    def _of(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """In the products' dtype: all ``up`` as one, then ``down``, stacked unless it drops."""
        downs, ups, dtype = parameters[::2], parameters[1::2], self._dtype
        if downs[1:] and not self._drops:
            downs = [torch.cat([*downs])]
        if self._is_whole:
            up = ups[0].new_empty(self._shape, dtype=dtype).copy_(ups[0].T)
        else:
            up = ups[0].new_zeros(self._shape, dtype=dtype)
            for block, own in zip(self._blocks, ups, strict=True):
                up[block] = own.T
        return [up, *(down.to(dtype) for down in downs)]

    def _scaled(self, low: Tensor) -> Tensor:
        if type(self._scale) is float and self._scale == 1:
            return low
        return torch.mul(low, self._scale, out=torch.empty_like(low))

    def _add_product(self, total: Tensor, left: Tensor, right: Sequence[Tensor]) -> None:
        if total.dtype is self._dtype:
            self._products.input_gradient(left, right, total)
        else:
            total.add_(self._products.input_gradient(left, right))
