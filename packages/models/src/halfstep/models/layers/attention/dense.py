"""Full self-attention on padded sequences, by batched products with one softmax between them.

It serves what torch's fused kernels lack: a second derivative, and disentangled attention. Backward
computes the scores again, so only one layer's are ever held.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import backend_for
from halfstep.core.cuda import gpu_of
from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.models.layers.attention import distances
from halfstep.models.layers.attention.grid import Grid, Members, by_length, extents
from halfstep.models.layers.attention.matrices import Matrices
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings
from halfstep.models.layers.packing import Packing
from halfstep.models.ops import product
from halfstep.models.ops.masks import masks_for
from halfstep.models.ops.softmax import LENGTH_MULTIPLE, Scoring, TorchSoftmax, bind_softmax


class DenseRoute(Route):
    def __init__(
        self, like: Tensor, packing: Packing, settings: Settings, buckets: Tensor | None = None
    ) -> None:
        self._settings, needed = settings, extents(packing, settings)
        self._is_narrow = like.itemsize == 2 and product.has_fp32_results(like.device, like.dtype)
        self._dtype = dtype = like.dtype if self._is_narrow else sum_dtype(like)
        members: Members = [(max(needed), [*range(len(needed))])]
        if like.is_cpu:  # a GPU would only have more to launch
            (members,) = by_length([needed], needed)
        step = LENGTH_MULTIPLE if backend_for(like) == "cuda" else 1
        grid = Grid(like, packing, [(n + -n % step, some) for n, some in members], settings)
        layout: Any = {"heads_first": True, "dtype": dtype}
        self._inputs = Matrices(like, settings, grid, grid.inputs, packing.rows, 3, **layout)
        self._outputs = Matrices(like, settings, grid, grid.outputs, packing.rows, 1, **layout)
        reach = packing.shape[1] - 1
        columns = settings.buckets or (2 * reach + 1) * settings.biased
        shared = settings.kv_heads, settings.scale, settings.p, dtype, reach, buckets, columns
        self._scorings = []
        for (extent, _), (*shape, is_key) in zip(members, grid.groups, strict=True):
            is_key = like.new_ones(shape, dtype=torch.bool) if is_key is None else is_key
            if settings.group > 1:  # each square of a matrix's scores counts as a sequence
                is_key, extent = is_key.repeat_interleave(settings.group, 0), shape[1]
            self._scorings.append(Scoring(is_key, extent, *shared, masks_for(like)))
        self._softmaxes = [*map(bind_softmax, self._scorings)]

    @staticmethod
    def is_preferred(like: Tensor, settings: Settings, is_eager: bool) -> bool:
        """For a tensor on a GPU: whether torch's public attention would have no fused kernel."""
        if settings.window or settings.source or backend_for(like) != "cuda":
            return False
        return is_eager or (like.dtype is torch.bfloat16 and gpu_of(like).capability < 80)

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        buffer, table = self._outputs.empty(), self._table(*context)
        groups = self._inputs.of(qkv), self._outputs.groups(buffer), self._softmaxes
        with without_autocast(qkv.device):
            for parts, output, softmax, own in zip(*groups, self._seeds(seed), strict=False):
                query, key, value = parts
                weights = softmax.forward(self._wide(query, key.mT), self._bias(parts, table), own)
                torch.bmm(weights, value, out=output[0])
        return self._outputs.rows(buffer, qkv.dtype), (qkv, *context)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        (qkv, *context), settings, buffer = saved, self._settings, self._inputs.empty()
        table, scale, grad_tables = self._table(*context), settings.scale, []
        groups = self._inputs.of(qkv), self._inputs.groups(buffer), self._outputs.of(grad)
        with without_autocast(qkv.device):
            for parts, grads, upstream, softmax, own in zip(
                *groups, self._softmaxes, self._seeds(seed), strict=False
            ):
                (query, key, value), incoming = parts, upstream[0]
                inputs = self._wide(query, key.mT), self._bias(parts, table), own
                weights, grad_scores, grad_terms = softmax.backward(
                    *inputs, self._wide(incoming, value.mT)
                )
                grad_query, grad_key, grad_value = grads
                grad_query.baddbmm_(grad_scores, key, beta=0, alpha=scale)
                grad_key.baddbmm_(grad_scores.mT, query, beta=0, alpha=scale)
                torch.bmm(weights.mT, incoming, out=grad_value)
                if grad_terms is not None:
                    self._content(grads).baddbmm_(grad_terms, table, alpha=scale)
                    grad_tables.append(self._wide(grad_terms.mT, self._content(parts)))
                elif settings.biased and table.requires_grad:
                    grad_tables.append(self._bias_gradient(grad_scores, table))
        grad_qkv = self._inputs.rows(buffer, qkv.dtype)
        if not context:
            return grad_qkv, None
        total = sum(grad_tables[1:], grad_tables[0]) if grad_tables else None
        if total is not None and settings.buckets:
            by_bucket = torch.empty_like(context[0])
            torch.mul(total, scale, out=self._by_head(by_bucket))
            total = by_bucket
        return grad_qkv, None, total

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        wide, outputs = sum_dtype(qkv), []
        table = self._table(*context)
        groups = self._inputs.of(qkv), self._scorings, self._seeds(seed)
        with without_autocast(qkv.device):
            for parts, scoring, own in zip(*groups, strict=False):
                query, key, value = (part.to(wide) for part in parts)
                bias = (
                    self._content(parts).to(wide) @ table.to(wide).mT
                    if scoring.buckets is not None
                    else table
                )
                weights = TorchSoftmax(scoring._replace(dtype=wide)).forward(
                    query @ key.mT, bias, own
                )
                outputs.append((weights @ value).flatten(0, 1))
        return self._outputs.rows(torch.cat(outputs), qkv.dtype)

    def _seeds(self, seed: Tensor | None) -> Iterator[Tensor | None]:
        """One for each group."""
        seed = seed if self._settings.p else None
        for number in range(len(self._scorings)):
            yield seed ^ number if number and seed is not None else seed

    def _wide(self, left: Tensor, right: Tensor) -> Tensor:
        """A product in the dtype of sums, where it cannot overflow."""
        return torch.bmm(left, right, torch.float32) if self._is_narrow else torch.bmm(left, right)

    def _table(self, context: Any = None) -> Any:
        """A bias as it is, or the relative positions as [2 * heads, buckets, head size]."""
        return self._by_head(context.to(self._dtype)) if self._settings.buckets else context

    def _by_head(self, positions: Tensor) -> Tensor:
        return positions.view(len(positions), -1, self._settings.head_size).transpose(0, 1)

    def _content(self, parts: Tensor) -> Tensor:
        """The queries and the keys, as [2 * heads, slots, head size]."""
        return parts[:2].view(2 * self._settings.heads, -1, self._settings.head_size)

    def _bias(self, parts: Tensor, table: Any) -> Any:
        return self._wide(self._content(parts), table.mT) if self._settings.buckets else table

    def _bias_gradient(self, grad_scores: Tensor, table: Tensor) -> Tensor:
        length = grad_scores.shape[1]
        by_head = grad_scores.view(len(table), -1, length, length).sum(1, dtype=table.dtype)
        beyond = table.shape[1] // 2 + 1 - length  # negative where empty slots reach further
        return F.pad(distances.sum_diagonals(by_head), (beyond, beyond))
