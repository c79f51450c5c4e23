"""Attention on torch's packed flash kernels, which read qkv where it lies.

Their dropout draws from the device's generator, and not from the seed.
"""

import torch
from torch import Tensor

from halfstep.core import torch_private
from halfstep.core.cuda import gpu_of
from halfstep.core.tensors import HALF_DTYPES, moved
from halfstep.models.layers.attention import first_use
from halfstep.models.layers.attention.route import Gradients, Replayed, Route, Saved, Settings
from halfstep.models.layers.packing import Packing

# Forward takes 256. Beyond this, torch keeps backward off the GPUs with less shared memory.
_MOST_HEAD_SIZE = 192


class FlashRoute(Route):
    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        if packing.counts == packing.keys:
            of_queries = of_keys = packing.cu_seqlens
        else:
            of_queries, of_keys = _cu_seqlens_with_padding(packing)
        longest, is_causal = packing.max_seqlen, False
        self._arguments = of_queries, of_keys, longest, longest, settings.p, is_causal
        before, after = settings.window or (None, None)
        self._options = dict(scale=settings.scale, window_size_left=before, window_size_right=after)
        self._heads = settings.heads, settings.head_size

    @staticmethod
    def is_usable(like: Tensor, packing: Packing, settings: Settings) -> bool:
        """For a tensor whose backend is "cuda"."""
        return (
            like.is_cuda
            and like.dtype in HALF_DTYPES
            and gpu_of(like).capability >= 80
            and torch.backends.cuda.is_flash_attention_available()
            and torch.backends.cuda.flash_sdp_enabled()
            and settings.head_size % 8 == 0
            and settings.head_size <= _MOST_HEAD_SIZE
            and settings.p < 1
            and 2 * len(packing.counts) <= first_use.MOST_SEQUENCES
            # Flash measures a window in rows.
            and (settings.window is None or packing.is_gapless)
            and first_use.passes_check(
                "flash attention", FlashRoute, like, settings, needs_gapless=True
            )
        )

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        inputs = qkv.view(-1, 3, *self._heads).unbind(1)
        output, log_sums, rng_state, unused, _ = torch_private.flash_forward(
            *inputs, *self._arguments, False, **self._options
        )
        return output.flatten(1), (qkv, output, log_sums, rng_state, unused)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        qkv, output, log_sums, *rng = saved
        tensors = grad.view_as(output), *qkv.view(-1, 3, *self._heads).unbind(1), output, log_sums
        grads = torch_private.flash_backward(*tensors, *self._arguments, *rng, **self._options)
        return torch.cat(grads, 1).view_as(qkv), None

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        def gradients(grad: Tensor, qkv: Tensor) -> tuple[Tensor]:
            return self.backward((qkv, *saved[1:]), seed, grad.contiguous(), False)[:1]

        return Replayed.apply(saved[1].flatten(1), gradients, qkv)  # type: ignore[no-any-return,no-untyped-call]


def _cu_seqlens_with_padding(packing: Packing) -> tuple[Tensor, ...]:
    """Where the queries and the keys start, if some rows are queries but no keys.

    Flash must be given every row as a key. So after each sequence comes one that has its padding
    as keys, and no queries: the kernel writes zeros for their gradients.
    """
    counts, keys = torch.tensor([packing.counts, packing.keys], device="cpu")
    ends, starts = counts.cumsum(0), counts.new_zeros((2, 2 * len(counts) + 1), dtype=torch.int32)
    starts[:, 2::2], starts[0, 1::2], starts[1, 1::2] = ends, ends, ends - counts + keys
    return moved(starts, packing.device).unbind()
