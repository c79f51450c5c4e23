"""What every route of attention is given, and what it offers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.models.layers.attention.places import places_of
from halfstep.models.layers.packing import Packing
from halfstep.models.ops.attention import AttentionOperands

Saved = Sequence[Any]  # tensors or Nones. The first is qkv
# Of qkv, then a None in place of the output, then of the context if there is one.
Gradients = tuple[Any, ...]
Window = tuple[int, int]  # how many positions a query sees before its own, and after it


class Settings(NamedTuple):
    heads: int
    head_size: int
    p: float
    scale: float
    window: Window | None  # None if it would hide no key of this batch
    source: Packing | None = None  # of the keys and values, in cross-attention
    biased: bool = False
    buckets: int = 0  # how many there are, in disentangled attention
    group: int = 1  # so many adjacent heads share a key and a value

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group

    def is_causal(self, packing: Packing) -> bool:
        """Whether the window hides the later keys, and no others."""
        return (
            self.window is not None and self.window[0] >= farthest(packing) and not self.window[1]
        )

    def is_triangular(self, packing: Packing) -> bool:
        """Whether each key's row sees itself and the rows before it, and other rows see none."""
        return self.is_causal(packing) and self.goes_by_rows(packing)

    def goes_by_rows(self, packing: Packing) -> bool:
        """Whether the window may be measured in rows, and hides all keys from any padding."""
        if self.window is None:
            return False
        if packing.counts == packing.keys:
            return self.is_causal(packing) or packing.is_gapless
        places = places_of(packing)
        is_blind = not (self.window[1] or places.has_late_padding)
        return is_blind and (self.is_causal(packing) or places.has_adjacent_keys)

    def operands(
        self, qkv: Tensor, packing: Packing, seed: Tensor | None, context: Tensor | None = None
    ) -> AttentionOperands:
        """The same attention, for the op."""
        sizes = self.heads, packing.max_seqlen
        first = qkv, context, packing.spans, seed, *sizes, self.p, self.scale
        if self.source:
            return AttentionOperands(*first, None, 0, 0, self.source.spans, max(self.source.keys))
        kv_heads = self.kv_heads if self.group > 1 else 0
        if self.window or self.biased:
            window = self.window or (packing.shape[1], packing.shape[1])
            return AttentionOperands(*first, packing.positions, *window, kv_heads=kv_heads)
        return AttentionOperands(*first, kv_heads=kv_heads)


def farthest(packing: Packing) -> int:
    """An upper bound on the distance between two positions of a sequence."""
    return (packing.max_seqlen if packing.is_gapless else packing.shape[1]) - 1


class Route:
    """Attention on one batch, as a bound mixer. It holds nothing of any one layer.

    ``qkv``, the output and ``context`` are those of ``Attention``.
    """

    recomputes_output = False

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        """The output, and what to save. It runs outside autograd, as ``backward`` does."""
        raise NotImplementedError

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        """A table gets None unless it requires a gradient."""
        raise NotImplementedError

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        """The output of the forward that gave ``saved``, through autograd."""
        raise NotImplementedError


class Replayed(torch.autograd.Function):
    """An output that is known already, for a kernel whose dropout cannot be drawn again.

    ``gradients(grad, *inputs)`` runs under autograd, so torch refuses a second derivative of its
    fused kernels just as it does in the unfused model.
    """

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, gradients: Callable[..., Sequence[Tensor]], *inputs: Tensor
    ) -> Tensor:
        ctx.gradients = gradients
        ctx.save_for_backward(*inputs)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grad, *ctx.saved_tensors)
