"""Attention's weights on padded sequences: the work between its batched products.

``products`` are those of queries and keys, [heads * sequences, length, length] in the dtype of
sums. They may be overwritten. A ``context`` is in that dtype too: a bias [heads, 2 * reach + 1], or
with ``buckets`` the terms [2 * heads, sequences * length, columns], as in ``attention.py``.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.cuda import Kernel, gpu_of
from halfstep.core.dropout import keep_rule, kept
from halfstep.core.tensors import sum_dtype
from halfstep.models.ops.add import dropout_add
from halfstep.models.ops.masks import Kept

__all__ = ["LENGTH_MULTIPLE", "Scoring", "TorchSoftmax", "bind_softmax"]

SOFTMAX = Kernel(
    "models/softmax.cu",
    "softmax",
    "float* scores; const float* bias; const unsigned char* is_key; const i64* buckets; "
    "const u64* seed; const float* grad; Element* weights; Element* grad_scores",
    "i64 rows; int sequences; int length; int extent; int reach; int columns; float scale; "
    "int keep_threshold; float keep_scale",
)
BUCKET_SUMS = Kernel(
    "models/bucket_sums.cu",
    "bucket_sums",
    "const Element* grad_scores; const i64* runs; Element* output",
    "i64 rows; int length; int columns",
)

LENGTH_MULTIPLE = 8  # which the kernel needs, and tensor cores too
_THREADS, _BLOCK_ROWS = 128, 8


class Scoring(NamedTuple):
    """What is the same in every layer."""

    is_key: Tensor  # bool [sequences, length], with a key in each
    extent: int  # the slots from there on are empty
    heads: int
    scale: float
    p: float
    dtype: torch.dtype  # of the weights, and of the gradients that backward returns
    reach: int = 0  # the longest distance that the context has. It is at least extent - 1
    buckets: Tensor | None = None  # int64 [2 * reach + 1]. Equal entries are adjacent
    columns: int = 0  # of the context, if there is one
    masks: Kept = kept


class TorchSoftmax:
    """Its forward is differentiable."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring, is_key = scoring, scoring.is_key
        sequences, length = is_key.shape
        self._shape = scoring.heads, sequences, length, length
        slot, reach = torch.arange(length, device=is_key.device), scoring.reach
        self._entries = (slot - slot[:, None]).clamp_(-reach, reach) + reach
        self._is_hidden = ~is_key[:, None]
        if scoring.buckets is not None:
            self._entries = scoring.buckets[self._entries].expand(self._shape)
            self._is_constant = ~is_key[:, :, None]
            self._is_hidden = (slot >= scoring.extent).where(self._is_constant, self._is_hidden)

    def forward(self, products: Tensor, context: Tensor | None, seed: Tensor | None) -> Tensor:
        return self._drop(self._weights(products, context), seed).to(self._scoring.dtype)

    def backward(
        self, products: Tensor, context: Tensor | None, seed: Tensor | None, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Forward's result again, and the gradients of the scores and of any terms, not scaled."""
        weights, dtype = self._weights(products, context), self._scoring.dtype
        dropped = self._drop(weights, seed)
        weighted = grad * dropped
        grad_scores = weighted.addcmul_(weights, weighted.sum(-1, keepdim=True), value=-1)
        if context is None or self._scoring.buckets is None:
            return dropped.to(dtype), grad_scores.to(dtype), None
        by_head = grad_scores.view(self._shape).masked_fill_(self._is_constant, 0)
        of_queries, of_keys = self._sides(grad_terms := torch.zeros_like(context))
        of_queries.scatter_add_(3, self._entries, by_head)
        of_keys.scatter_add_(3, self._entries.mT, by_head.mT)
        return dropped.to(dtype), grad_scores.to(dtype), grad_terms.to(dtype)

    def _weights(self, products: Tensor, context: Tensor | None) -> Tensor:
        scores, scale = products.view(self._shape), self._scoring.scale
        if context is None:
            scores = scores * scale
        elif self._scoring.buckets is None:
            scores = context[:, None, self._entries].add(scores, alpha=scale)
        else:
            of_queries, of_keys = self._sides(context)
            scores = of_queries.gather(3, self._entries).add_(scores)
            scores = scores.add_(of_keys.gather(3, self._entries.mT).mT).mul_(scale)
            scores.masked_fill_(self._is_constant, 0)
        return scores.masked_fill_(self._is_hidden, -torch.inf).softmax(-1).view(products.shape)

    def _sides(self, terms: Tensor) -> tuple[Tensor, ...]:
        return terms.view(2, *self._shape[:3], -1).unbind()

    def _drop(self, weights: Tensor, seed: Tensor | None) -> Tensor:
        p, masks = self._scoring.p, self._scoring.masks
        return dropout_add(weights.flatten(0, 1), None, seed, p, masks).view(weights.shape)


class _CudaSoftmax:
    def __init__(self, scoring: Scoring) -> None:
        is_key, extent, heads, scale, p, dtype, reach, buckets, columns, _ = self._scoring = scoring
        (sequences, length), gpu = is_key.shape, gpu_of(is_key)
        rows, has_terms = heads * sequences * length, buckets is not None
        *directions, sums = variants = _variants(dtype, has_terms)
        for variant in variants[: 2 + has_terms]:
            gpu.load(variant)
        blocks = -(-rows // _BLOCK_ROWS)
        self._forward, self._backward = (
            functools.partial(gpu.launch, variant, blocks) for variant in directions
        )
        self._scalars = rows, sequences, length, extent, reach, columns, scale, *keep_rule(p)
        if buckets is not None:
            is_in = buckets == torch.arange(columns, device=buckets.device)[:, None]
            # Each bucket's first distance, and how many it has.
            self._runs = torch.stack([is_in.byte().argmax(1) - reach, is_in.sum(1)], 1)
            self._sum = functools.partial(gpu.launch, sums, -(-2 * rows * columns // _THREADS))
            self._sum_scalars = rows, length, columns

    def forward(self, products: Tensor, context: Tensor | None, seed: Tensor | None) -> Tensor:
        scoring = self._scoring
        weights = torch.empty_like(products, dtype=scoring.dtype)
        inputs = products, context, scoring.is_key, scoring.buckets, seed
        self._forward((*inputs, None, weights, None), self._scalars)
        return weights

    def backward(
        self, products: Tensor, context: Tensor | None, seed: Tensor | None, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        scoring = self._scoring
        weights, grad_scores = (torch.empty_like(grad, dtype=scoring.dtype) for _ in range(2))
        inputs = products, context, scoring.is_key, scoring.buckets, seed
        self._backward((*inputs, grad, weights, grad_scores), self._scalars)
        if context is None or scoring.buckets is None:
            return weights, grad_scores, None
        grad_terms = torch.empty_like(context, dtype=scoring.dtype)
        self._sum((grad_scores, self._runs, grad_terms), self._sum_scalars)
        return weights, grad_scores, grad_terms


@functools.cache
def _variants(dtype: torch.dtype, has_terms: bool) -> list[Any]:
    directions = [
        SOFTMAX.variant(_THREADS, Element=dtype, kDisentangled=has_terms, kBackward=is_backward)
        for is_backward in (False, True)
    ]
    return [*directions, BUCKET_SUMS.variant(_THREADS, Element=dtype)]


def _probe(backend: Any, like: Scoring) -> list[Tensor | None]:
    device, (sequences, length) = like.is_key.device, (3, 24)

    def values(*shape: int) -> Tensor:
        return probe_values(*shape, seed=sum(shape), device=device, dtype=torch.float32)

    is_key = (values(sequences, length) > -0.5) & (torch.arange(length, device=device) < 21)
    scoring = Scoring(is_key, 21, 2, 0.5, 0.25, like.dtype, 20, None, 41)
    context = values(2, 41) if like.columns else None
    if like.buckets is not None:
        scoring = scoring._replace(buckets=torch.arange(41, device=device) // 3, columns=14)
        context = values(4, sequences * length, 14)
    softmax, seed = backend(scoring), torch.full((1,), 0x123456789ABCDEF, device=device)
    products, grad = values(2, 2 * sequences, length, length)
    output = softmax.forward(products.clone(), context, seed)
    return [output, *softmax.backward(products, context, seed, grad)]


_BACKENDS = Backends("softmax", torch=TorchSoftmax, cuda=_CudaSoftmax)


def bind_softmax(scoring: Scoring) -> Any:
    """The two passes of ``TorchSoftmax`` on any backend, for contiguous tensors and no autograd."""
    like = scoring.is_key.new_empty(0, dtype=scoring.dtype)
    if scoring.is_key.shape[1] % LENGTH_MULTIPLE or sum_dtype(like) is not torch.float32:
        return TorchSoftmax(scoring)
    options = scoring.buckets is not None, scoring.columns > 0
    backend = _BACKENDS.choose([like], lambda module: _probe(module, scoring), options)
    return _BACKENDS.run(backend, lambda module: module(scoring))
