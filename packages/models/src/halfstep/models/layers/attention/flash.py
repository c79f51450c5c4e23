"""Attention on torch's packed flash kernels, which read qkv where it lies.

Their dropout draws from the device's generator, and not from the seed.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core import torch_private
from halfstep.core.cuda import gpu_of
from halfstep.core.tensors import HALF_DTYPES, moved
from halfstep.models.layers.attention import first_use
from halfstep.models.layers.attention.route import Gradients, Replayed, Route, Saved, Settings
from halfstep.models.layers.packing import Packing


class FlashRoute(Route):
    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        source = settings.source or packing
        if source.counts == source.keys:
            starts: Sequence[Tensor] = packing.cu_seqlens, source.cu_seqlens
        else:
            starts = _cu_seqlens_with_padding(packing, source, settings.window is not None)
        is_causal = settings.is_causal(packing)
        # With grouped queries, flash takes a longest of 1 to mean one query in every sequence.
        longest = max(packing.max_seqlen, 2), source.max_seqlen
        self._arguments = *starts, *longest, settings.p, is_causal
        before, after = (None, None) if is_causal else settings.window or (None, None)
        self._options = dict(scale=settings.scale, window_size_left=before, window_size_right=after)
        self._heads = settings.heads, settings.head_size
        self._parts = [settings.heads, settings.kv_heads, settings.kv_heads]
        self._by_head = -1, sum(self._parts), settings.head_size

    @staticmethod
    def is_usable(like: Tensor, packing: Packing, settings: Settings) -> bool:
        """For a tensor whose backend is "cuda"."""
        return (
            like.is_cuda
            and like.dtype in HALF_DTYPES
            and gpu_of(like).capability >= 80
            and torch.backends.cuda.is_flash_attention_available()
            and torch.backends.cuda.flash_sdp_enabled()
            and _takes_head_size(settings)
            and settings.p < 1
            and not settings.biased
            and 3 * len(packing.counts) <= first_use.MOST_SEQUENCES
            # Flash measures a window in rows, and back from the last query and the last key.
            and (settings.window is None or settings.goes_by_rows(packing))
            and first_use.passes_check("flash attention", FlashRoute, like, packing, settings)
        )

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        output, log_sums, rng_state, unused, _ = torch_private.flash_forward(
            *self._split(qkv, *context), *self._arguments, False, **self._options
        )
        return output.flatten(1), (qkv, output, log_sums, rng_state, unused, *context)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        qkv, output, log_sums, rng_state, unused, *context = saved
        tensors = grad.view_as(output), *self._split(qkv, *context), output, log_sums
        grads = torch_private.flash_backward(
            *tensors, *self._arguments, rng_state, unused, **self._options
        )
        if context:
            return grads[0].reshape_as(qkv), None, torch.cat(grads[1:], 1).view_as(context[0])
        return torch.cat(grads, 1).view_as(qkv), None

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        def gradients(grad: Tensor, qkv: Tensor, *context: Tensor) -> Sequence[Tensor]:
            return self.backward((qkv, *saved[1:5], *context), seed, grad.contiguous(), False)[::2]

        return Replayed.apply(saved[1].flatten(1), gradients, qkv, *context)  # type: ignore[no-any-return,no-untyped-call]

    def _split(self, qkv: Tensor, source: Tensor | None = None) -> Sequence[Tensor]:
        """Queries, keys and values, each [rows, heads, head size]."""
        if source is None:
            return qkv.view(self._by_head).split_with_sizes(self._parts, 1)
        return qkv.view(-1, *self._heads), *source.view(-1, 2, *self._heads).unbind(1)


def _takes_head_size(settings: Settings) -> bool:
    """On every GPU. Backward has no kernel for the other sizes where shared memory is small."""
    size = settings.head_size
    return size % 8 == 0 and (size <= 192 or (224 < size <= 256 and not settings.p))


def _cu_seqlens_with_padding(
    packing: Packing, source: Packing, is_blind: bool
) -> tuple[Tensor, ...]:
    """Where the queries and the keys start, if some of the source's rows are no keys.

    Flash must be given every row as a key. So after each sequence comes one that has its padding
    as keys, and no queries: the kernel writes zeros for their gradients. If the padding
    ``is_blind``, a third has it as queries, and no keys: the kernel writes zeros for those too.
    """
    queries: list[int] = []
    keys: list[int] = []
    for count, rows, real in zip(packing.counts, source.counts, source.keys, strict=True):
        queries += (real, 0, rows - real) if is_blind else (count, 0)
        keys += (real, rows - real, 0) if is_blind else (real, rows - real)
    starts = [[*itertools.accumulate(sizes, initial=0)] for sizes in (queries, keys)]
    return moved(torch.tensor(starts, dtype=torch.int32, device="cpu"), packing.device).unbind()
