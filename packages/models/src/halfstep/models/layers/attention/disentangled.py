"""Attention whose scores also have a term for each query's, and each key's, relative position.

Each row's products with all buckets of distances take one batched product. A score then picks two.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from halfstep.core.op import gradients_by_autograd
from halfstep.core.tensors import aligned, sum_dtype, without_autocast
from halfstep.models.layers.attention import distances
from halfstep.models.layers.attention.grid import Grid, Group, by_length, extents
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings
from halfstep.models.layers.packing import Buckets, Packing
from halfstep.models.ops import product
from halfstep.models.ops.add import dropout_add
from halfstep.models.ops.attention import ATTENTION, AttentionOperands, BoundKernels, bind_kernels
from halfstep.models.ops.masks import masks_for


def choose_route(like: Tensor, packing: Packing, settings: Settings, buckets: Buckets) -> Route:
    seed = packing.spans[0, :1] if settings.p else None  # any int64 on the device
    terms = like.new_empty((), dtype=sum_dtype(like))
    terms = terms.expand(2 * settings.heads, packing.rows, buckets.size)
    reach = packing.shape[1] - 1
    operands = settings.operands(like, packing, seed, terms)._replace(
        positions=packing.positions, before=reach, after=reach, buckets=buckets.of_distance
    )
    if kernels := bind_kernels(operands):
        return _KernelRoute(kernels, operands, buckets)
    return _PaddedRoute(like, packing, settings, buckets)


class _KernelRoute(Route):
    def __init__(self, kernels: BoundKernels, like: AttentionOperands, buckets: Buckets) -> None:
        self._kernels, self._like = kernels, like
        qkv, heads, size = like.qkv, like.heads, like.head_size
        self._of_content = (2 * heads, like.context.shape[1], size), (size, qkv.shape[1], 1)  # type: ignore[union-attr]
        self._of_table = (2 * heads, buckets.size, size), (size, 2 * heads * size, 1)
        self._is_narrow = qkv.itemsize == 2 and product.has_fp32_results(qkv.device, qkv.dtype)

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        seed = seed if self._like.p else None
        output, log_sums = self._kernels.forward(qkv, seed, self._terms(qkv, *context)[0])
        return output, (qkv, log_sums, *context)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        (qkv, log_sums, table), seed = saved, seed if self._like.p else None
        terms, content, positions = self._terms(qkv, table)
        grad_qkv, grad_terms = self._kernels.backward(qkv, seed, log_sums, grad, terms, True)
        assert grad_terms is not None
        grad_terms, grad_table = grad_terms.to(content.dtype), torch.empty_like(table)
        grad_content = grad_qkv.as_strided(*self._of_content)
        with without_autocast(qkv.device):
            if self._is_narrow:  # cuBLAS writes to strided matrices
                grad_content.baddbmm_(grad_terms, positions)
                torch.bmm(grad_terms.mT, content, out=grad_table.as_strided(*self._of_table))
            else:
                grad_content.add_(torch.bmm(grad_terms, positions))
                grad_table.as_strided(*self._of_table).copy_(torch.bmm(grad_terms.mT, content))
        return grad_qkv, None, grad_table

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        like, wide = self._like, sum_dtype(qkv)
        content, positions = (
            each.to(wide).unflatten(1, (-1, like.head_size))[:, : 2 * like.heads].transpose(0, 1)
            for each in (qkv, *context)
        )
        with without_autocast(qkv.device):
            terms = content @ positions.mT
        return ATTENTION(like._replace(qkv=qkv, context=terms, seed=seed if like.p else None))

    def _terms(self, qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The products in fp32, where they cannot overflow, and their two factors."""
        content, positions = qkv.as_strided(*self._of_content), table.as_strided(*self._of_table)
        with without_autocast(qkv.device):
            if self._is_narrow:
                return torch.bmm(content, positions.mT, torch.float32), content, positions
            content, positions = content.float(), positions.float()
            return torch.bmm(content, positions.mT), content, positions


class _PaddedRoute(Route):
    """On torch's ops. Backward computes the scores again, so only one layer's are ever held."""

    def __init__(
        self, like: Tensor, packing: Packing, settings: Settings, buckets: Buckets
    ) -> None:
        self._settings, self._masks = settings, masks_for(like)
        self._dtype = sum_dtype(like) if like.is_cpu else like.dtype
        needed = extents(packing, settings)
        # A CPU gains from groups of similar lengths. A GPU would only have more to launch.
        (members,) = by_length([needed if like.is_cpu else [0] * len(needed)], needed)
        self._grid = Grid(like, packing, members, settings)
        self._buckets = []
        for length in (group.length for group in self._grid.groups):
            entries = distances.entries(buckets.of_distance[None], range(length), range(length))
            self._buckets.append(distances.spread(entries, length))

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        return self.replay(qkv, (), seed, *context), (qkv, *context)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        inputs = [each.detach().requires_grad_() for each in saved]
        grads: Any = gradients_by_autograd(
            lambda qkv, table: self.replay(qkv, (), seed, table), inputs, grad
        )
        return aligned(grads[0]), None, aligned(grads[1])

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        grid, settings = self._grid, self._settings
        with without_autocast(qkv.device):
            # Scaled first, so that no product overflows fp16.
            table = context[0].to(self._dtype) * settings.scale
            table = table.unflatten(1, (2, settings.heads, -1)).permute(1, 2, 3, 0)
            attend = functools.partial(self._attend, table, seed if settings.p else None)
            groups = grid.split(qkv, grid.inputs), grid.groups, self._buckets
            outputs = [*map(attend, range(len(grid.groups)), *groups)]
            return grid.join([each.to(qkv.dtype) for each in outputs], grid.outputs)

    def _attend(
        self,
        table: Tensor,
        seed: Tensor | None,
        number: int,
        padded: Tensor,
        group: Group,
        buckets: Tensor,
    ) -> Tensor:
        """``table`` is [2, heads, head size, buckets], and ``buckets`` [1, queries, keys]."""
        (heads, size, p, scale), (sequences, length, is_key) = self._settings[:4], group
        parts = padded.view(sequences, length, 3, heads, size).permute(2, 3, 0, 1, 4)
        query, key, value = parts.to(self._dtype, memory_format=torch.contiguous_format).unbind()
        shape = heads, sequences, length, length

        def term(content: Tensor, positions: Tensor, index: Tensor) -> Tensor:
            """In fp32, since many scores may share an entry, and their gradients are summed."""
            products = (content.flatten(1, 2) @ positions).to(sum_dtype(content))
            return products.view(*shape[:3], -1).gather(3, index.expand(shape))

        scores = term(query, table[0], buckets) + term(key, table[1], buckets.mT).mT
        scores += (query * scale) @ key.mT
        if is_key is not None:
            scores = scores.masked_fill_(~is_key[:, None], -torch.inf)
            scores = scores.masked_fill_(~is_key[:, :, None], 0)
        weights = scores.softmax(-1).to(self._dtype).reshape(-1, length)
        if seed is not None:
            weights = dropout_add(weights, None, seed ^ number if number else seed, p, self._masks)
        return (weights.view(shape) @ value).permute(1, 2, 0, 3).flatten(2)
