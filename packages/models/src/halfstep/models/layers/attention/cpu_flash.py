"""Long sequences on a CPU's PyTorch path, on the fused kernel behind SDPA.

It is quicker than separate products there, but has no dropout and no gradient for a bias.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from halfstep.core import torch_private
from halfstep.core.cpu.half_matmul import has_matrix_hardware
from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.models.layers.attention.cpu import CpuRoute
from halfstep.models.layers.attention.grid import Grid, by_length, hiding
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings
from halfstep.models.layers.attention.sharing import repeated, summed
from halfstep.models.layers.packing import Packing

_LEAST_KEYS = 96
# With fewer, separate products gain more: they skip the later keys in smaller blocks. That
# holds up to twice as many, unless the fused kernel can multiply in 16 bits.
_LEAST_CAUSAL_KEYS = 1024


class CpuFlashRoute(Route):
    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        self._by_products = CpuRoute(like, packing, settings)
        self._settings, source = settings, settings.source
        self._dtype = like.dtype if _is_native(like) else sum_dtype(like)
        keys = source.keys if source else packing.counts
        of_keys, of_queries = by_length([keys], keys, packing.counts)
        self._grids = [Grid(like, packing, of_queries, settings)]
        if source:
            self._grids.append(Grid(like, source, of_keys, only_keys=True))
        is_causal, self._options = settings.window is not None, []
        for group in self._grids[-1].groups:
            mask = None  # under causality, the empty slots come after every query
            if group.is_key is not None and not is_causal:
                mask = hiding(group.is_key, -torch.inf, self._dtype)[:, None, None]
            self._options.append(
                dict(dropout_p=0.0, is_causal=is_causal, attn_mask=mask, scale=settings.scale)
            )

    @staticmethod
    def is_usable(like: Tensor, packing: Packing, settings: Settings) -> bool:
        """For a tensor on a CPU."""
        least = _LEAST_CAUSAL_KEYS * (2 - _is_native(like)) if settings.window else _LEAST_KEYS
        return (
            not (settings.p or settings.biased)
            and (settings.window is None or settings.is_triangular(packing))
            and (settings.source or packing).max_seqlen >= least
            and torch.backends.cuda.flash_sdp_enabled()  # which SDPA obeys on a CPU too
        )

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        grid, outputs, log_sums = self._grids[0], [], []
        with without_autocast(qkv.device):
            for inputs, options in zip(self._inputs(qkv, *context), self._options, strict=True):
                padded, its_log_sums = torch_private.cpu_flash_forward(*inputs, **options)
                outputs.append(_joined([padded], qkv.dtype))
                log_sums.append(its_log_sums)
        output = grid.join(outputs, grid.outputs)
        return output, (qkv, *context, output, *log_sums)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        grid, count = self._grids[0], len(self._grids)
        padded = (grid.split(each, grid.outputs) for each in (grad, saved[count]))
        groups = *padded, self._inputs(*saved[:count]), saved[count + 1 :], self._options
        results = []
        with without_autocast(grad.device):
            for upstream, output, inputs, log_sums, options in zip(*groups, strict=True):
                tensors = *self._parts(upstream), *inputs, *self._parts(output), log_sums
                grads = torch_private.cpu_flash_backward(*tensors, **options)
                grads = summed(grads, self._settings.group)
                sides = [grads] if count == 1 else [grads[:1], grads[1:]]
                results.append([_joined(side, grad.dtype) for side in sides])
        pairs = zip(self._grids, zip(*results, strict=True), strict=True)
        grad_qkv, *grad_source = (each.join(parts, each.inputs) for each, parts in pairs)
        return grad_qkv, None, *grad_source

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        """By separate products, which have a second derivative."""
        return self._by_products.replay(qkv, (), None, *context)

    def _inputs(self, *sides: Tensor) -> Iterator[Sequence[Tensor]]:
        """Each group's queries, keys and values."""
        pairs = zip(self._grids, sides, strict=True)
        for padded in zip(*(grid.split(rows, grid.inputs) for grid, rows in pairs), strict=True):
            parts = [part for each in padded for part in self._parts(each)]
            yield repeated(parts, self._settings.group)

    def _parts(self, padded: Tensor) -> Sequence[Tensor]:
        """Each is [sequences, heads, length, head size]."""
        heads, size, kv_heads = *self._settings[:2], self._settings.kv_heads
        by_head = torch.unflatten(padded.to(self._dtype), 2, (-1, size)).transpose(1, 2)
        others = (by_head.shape[1] - heads) // kv_heads
        return by_head.split_with_sizes([heads, *[kv_heads] * others], 1)


def _is_native(like: Tensor) -> bool:
    return like.dtype is torch.bfloat16 and has_matrix_hardware(like.dtype)


def _joined(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The inverse of ``_parts``."""
    (sequences, _, length, size), heads = parts[0].shape, [part.shape[1] for part in parts]
    joined = parts[0].new_empty((sequences, length, sum(heads), size), dtype=dtype)
    for place, part in zip(joined.split_with_sizes(heads, 2), parts, strict=True):
        place.copy_(part.transpose(1, 2))
    return joined.flatten(2)
