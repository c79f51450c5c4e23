"""Attention in torch's own ops, on sequences padded to the longest, with the kernels' dropout mask.

It keeps every score, so layers use it only to check the kernels and for double backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.dropout import keep_rule, kept
from halfstep.core.tensors import widened, without_autocast
from halfstep.models.ops.attention_operands import AttentionOperands


class _Layout:
    """Between packed rows and [sequences, heads, longest, ...], for each one's first ``counts``."""

    def __init__(self, spans: Tensor, counts: Tensor, rows: int, longest: int) -> None:
        self._spans, self._counts, self._rows = spans, counts, rows
        slot = torch.arange(longest, device=spans.device)
        self.is_padding = slot >= counts[:, None]
        self.indices = (spans[:, :1] + slot).masked_fill(self.is_padding, 0)

    def pad(self, rows: Tensor) -> Tensor:
        """From [rows, heads, size], with zeros for padding."""
        return rows[self.indices].masked_fill(self.is_padding[..., None, None], 0).transpose(1, 2)

    def pack(self, padded: Tensor) -> Tensor:
        """To [rows, heads * size], with zeros for the rows that ``pad`` leaves out."""
        row, first = torch.arange(self._rows, device=padded.device), self._spans[:, 0]
        sequence = (row >= (first + self._spans[:, 1])[:, None]).sum(0)
        slot = row - first[sequence]
        is_left_out = slot >= self._counts[sequence]
        rows = padded.transpose(1, 2)[sequence, slot.masked_fill(is_left_out, 0)]
        return rows.flatten(1).masked_fill(is_left_out[:, None], 0)


class _Padded:
    """The operands as [sequences, heads, queries or keys, ...], and their scores."""

    def __init__(self, operands: AttentionOperands) -> None:
        qkv, context, spans, seed, heads, max_seqlen, p, scale, positions = operands[:9]
        kv, key_spans, rows = qkv, spans, qkv.shape[0]
        if context is not None and operands.source_spans is not None:
            kv, key_spans = context, operands.source_spans
        self.queries = _Layout(spans, spans[:, 1], rows, max_seqlen)
        keys = key_spans[:, 2 if operands.buckets is None else 1]
        self.keys = _Layout(key_spans, keys, kv.shape[0], operands.max_keys)
        width, by_head = heads * operands.head_size, (heads, operands.head_size)
        self.q = self.queries.pad(widened(qkv[:, :width]).unflatten(1, by_head))
        key_heads, size = operands.key_heads, operands.head_size
        pairs = widened(kv[:, -2 * key_heads * size :]).unflatten(1, (2, key_heads, size))
        if operands.kv_heads:
            pairs = pairs.repeat_interleave(heads // key_heads, 2)
        self.k, self.v = map(self.keys.pad, pairs.unbind(1))

        scores = self.q @ self.k.mT * scale
        hidden = self.queries.is_padding[:, :, None] | self.keys.is_padding[:, None]
        if positions is not None:
            of_keys, of_queries = positions[self.keys.indices], positions[self.queries.indices]
            self._distance = of_keys[:, None] - of_queries[:, :, None]
            hidden = hidden | (self._distance < -operands.before)
            hidden = hidden | (self._distance > operands.after)
        if (bias := operands.bias) is not None:
            scores = scores + bias[:, self._distance + bias.shape[1] // 2].transpose(0, 1)
        if context is not None and operands.buckets is not None:
            buckets = operands.buckets[self._distance + operands.before][:, None].expand_as(scores)
            of_queries, of_keys = map(self.queries.pad, context.transpose(0, 1).chunk(2, 1))
            terms = of_queries.gather(3, buckets) + of_keys.gather(3, buckets.mT).mT
            is_key = torch.arange(max_seqlen, device=qkv.device) < spans[:, 2:]
            hidden = hidden | (is_key[:, :, None] > is_key[:, None])
            self.is_real_query, self._buckets = is_key[:, None, :, None], buckets
            scores = (scores + terms * scale).where(self.is_real_query, 0)
        self._hidden = hidden[:, None]
        self._sees_none = self._hidden.all(-1, keepdim=True)
        self._scores = scores.masked_fill(self._hidden, -torch.inf).masked_fill(self._sees_none, 0)
        self._factors = None
        if seed is not None:
            mask = kept(seed, p, slice(0, rows * heads), operands.max_keys)
            mask = self.queries.pad(mask.unflatten(0, (rows, heads)))
            self._factors = mask.to(scores.dtype) * keep_rule(p)[1]

    def drop(self, weights: Tensor) -> Tensor:
        return weights if self._factors is None else weights * self._factors

    def weights(self) -> Tensor:
        return self._scores.softmax(-1).masked_fill(self._sees_none, 0)

    def log_sums(self) -> Tensor:
        log_sums = self._scores.logsumexp(-1, keepdim=True)
        return self.queries.pack(log_sums.masked_fill(self._sees_none, 0))

    def output(self) -> Tensor:
        return self.queries.pack(self.drop(self.weights()) @ self.v)

    def sums_by_distance(self, grad_scores: Tensor, width: int) -> Tensor:
        """The bias's gradient. No two keys of a query share an entry, so it needs no atomics."""
        entry = (self._distance + width // 2)[:, None].masked_fill(self._hidden, width)
        spread = grad_scores.new_zeros(*grad_scores.shape[:3], width + 1)
        return spread.scatter_(3, entry.expand_as(grad_scores), grad_scores)[..., :-1].sum((0, 2))

    def sums_by_bucket(self, grad_scores: Tensor, width: int) -> Tensor:
        """The gradient of disentangled attention's terms."""
        zeros = grad_scores.new_zeros(*grad_scores.shape[:3], width)
        sides = (self._buckets, grad_scores), (self._buckets.mT, grad_scores.mT)
        sums = torch.cat([self.queries.pack(zeros.scatter_add(3, *side)) for side in sides], 1)
        return torch.unflatten(sums, 1, (-1, width)).transpose(0, 1).contiguous()


def composite(operands: AttentionOperands) -> Tensor:
    with without_autocast(operands.qkv.device):
        return _Padded(operands).output().to(operands.qkv.dtype)


def forward(operands: AttentionOperands) -> tuple[Tensor, Tensor]:
    with without_autocast(operands.qkv.device):
        padded = _Padded(operands)
        output, log_sums = padded.output(), padded.log_sums()
    return output.to(operands.qkv.dtype).contiguous(), log_sums.contiguous()


def backward(
    operands: AttentionOperands, saved: Any, grad: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None]:
    dtype, bias = operands.qkv.dtype, operands.bias
    with without_autocast(grad.device):
        padded = _Padded(operands)
        grad = padded.queries.pad(widened(grad).unflatten(1, (operands.heads, operands.head_size)))
        weights = padded.weights()
        grad_weights = padded.drop(grad @ padded.v.mT)
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
        if operands.buckets is not None:
            grad_scores = grad_scores.where(padded.is_real_query, 0)
        grad_q = padded.queries.pack(grad_scores @ padded.k * operands.scale)
        grad_k = padded.keys.pack(grad_scores.mT @ padded.q * operands.scale)
        grad_v = padded.keys.pack(padded.drop(weights).mT @ grad)
        if operands.kv_heads:
            by_group = operands.kv_heads, -1, operands.head_size
            grad_k, grad_v = (g.unflatten(1, by_group).sum(2).flatten(1) for g in (grad_k, grad_v))
        if operands.source_spans is not None:
            return grad_q.to(dtype).contiguous(), torch.cat([grad_k, grad_v], 1).to(dtype)
        grad_qkv = torch.cat([grad_q, grad_k, grad_v], 1).to(dtype)
        if operands.buckets is not None and (terms := operands.context) is not None:
            return grad_qkv, padded.sums_by_bucket(grad_scores * operands.scale, terms.shape[2])
        if bias is None or not wanted[1]:
            return grad_qkv, None
        return grad_qkv, padded.sums_by_distance(grad_scores, bias.shape[1])
