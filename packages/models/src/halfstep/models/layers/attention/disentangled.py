"""Attention whose scores also have a term for each query's, and each key's, relative position.

Each row's products with all buckets of distances take one batched product. A score then picks two.
"""

import torch
from torch import Tensor

from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.models.layers.attention.dense import DenseRoute
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings
from halfstep.models.layers.packing import Buckets, Packing
from halfstep.models.ops import product
from halfstep.models.ops.attention import ATTENTION, AttentionOperands, BoundKernels, bind_kernels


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
    return DenseRoute(like, packing, settings, buckets.of_distance)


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
