"""Linear layers with low-rank adapters (LoRA; Hu et al., 2021)."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.torch_private import count_dispatch_modes
from halfstep.models.layers.parts import Dropout
from halfstep.models.ops.add import dropout_add
from halfstep.models.ops.linear import Linear, linear
from halfstep.models.ops.low_rank import low_rank_for
from halfstep.models.ops.masks import Kept
from halfstep.models.ops.product import keeping_dtype, product_dtype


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
        return BoundAdapters(
            self.adapters, like, like.new_empty(0, width), product_dtype(tensors[0])
        )


class BoundAdapters:
    """Only allocates and launches. ``parameters`` are each adapter's two matrices, in turn."""

    def __init__(
        self, adapters: Sequence[Adapter], input: Tensor, output: Tensor, dtype: torch.dtype
    ) -> None:
        # The products on each adapter's input and on its outputs, and its scale.
        self._adapters = [
            (
                low_rank_for(input, slice(0, input.shape[1]), p, dtype),
                low_rank_for(output, slice(start, start + len(up)), 0.0, dtype),
                scale,
            )
            for _, up, start, scale, p in adapters
        ]
        self._weights, own = self._adapters[0][0].weights, self._adapters[0][0].dtype
        self._in_own_dtype: Callable[[], Any] = contextlib.nullcontext
        if own is not input.dtype:
            self._in_own_dtype = functools.partial(keeping_dtype, input.to(own))

    def forward(
        self, input: Tensor, output: Tensor, parameters: Sequence[Tensor], seeds: Sequence[Any]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Add to ``output``. Returns the sum, and what to save: three tensors for each adapter."""
        if count_dispatch_modes():  # selective checkpointing may have kept this very tensor
            output = output.clone()
        weights, saved = iter(self._weights(parameters)), list[Tensor]()
        with self._in_own_dtype():
            for (before, after, scale), seed in zip(self._adapters, seeds, strict=True):
                down, up = next(weights), next(weights)
                low = before.project(input, seed, down, scale, False)
                output = after.add(output, None, up, low, True)
                saved += down, up, low
        return output, saved

    def backward(
        self, saved: Sequence[Tensor], grad: Tensor, total: Tensor | None, seeds: Sequence[Any]
    ) -> tuple[Tensor | None, Sequence[Tensor]]:
        """The input's gradient, added to ``total`` unless that is None; and each low rank's."""
        grad_lows = []
        with self._in_own_dtype():
            for index, (before, after, scale) in enumerate(self._adapters):
                grad_lows.append(after.project(grad, None, saved[3 * index + 1], scale, True))
                if total is not None:
                    total = before.add(total, seeds[index], saved[3 * index], grad_lows[-1], False)
        return total, grad_lows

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
        grads = []
        with self._in_own_dtype():
            for index, (before, after, _) in enumerate(self._adapters):
                grads.append(before.gradient(input, seeds[index], grad_lows[index], dtype, False))
                grads.append(after.gradient(grad, None, saved[3 * index + 2], dtype, True))
        return grads
