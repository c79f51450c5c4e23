"""The arguments and results of attention's kernels, which are alike on CUDA and SIMD."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.dropout import keep_rule
from halfstep.models.ops.attention_operands import AttentionOperands

Launch = Callable[[Sequence[Tensor | None], Sequence[Any]], object]  # takes tensors and scalars


class BoundKernels:
    """A backend's kernels, with all operands fixed but ``qkv``, ``context`` and ``seed``.

    The kernels read a query at the start of each row of one tensor, and a key and a value at the
    end of each row of another. For self-attention both are ``qkv``.
    """

    def __init__(
        self, like: AttentionOperands, forward: Launch, backward: Launch, *more_scalars: Any
    ) -> None:
        context, spans, source_spans, heads = (
            like.context,
            like.spans,
            like.source_spans,
            like.heads,
        )
        self._forward, self._backward = forward, backward
        size, self._is_cross = like.head_size, source_spans is not None
        self._heads, self._width, self._sequences = heads, heads * size, spans.shape[0]
        key_spans = spans if source_spans is None else source_spans
        self._layout = spans, key_spans, like.positions, like.buckets
        self._has_terms = like.buckets is not None
        q_width = like.qkv.shape[1]
        kv_width = 2 * self._width if self._is_cross else q_width
        bias_width = 0 if context is None or self._is_cross else context.shape[-1]
        term_rows = 0 if context is None or like.buckets is None else context.shape[1]
        sizes = heads, like.key_heads, size, q_width, kv_width, bias_width, term_rows
        self._scalars = (
            *sizes,
            like.scale,
            like.before,
            like.after,
            *keep_rule(like.p),
            *more_scalars,
        )

    def forward(
        self, qkv: Tensor, seed: Tensor | None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exps."""
        rows = qkv.shape[0]
        output = qkv.new_empty(rows, self._width)
        log_sums = qkv.new_empty(rows, self._heads, dtype=torch.float32)
        inputs = (qkv, context, None) if self._is_cross else (qkv, qkv, context)
        self._forward((*inputs, *self._layout, seed, output, log_sums), self._scalars)
        return output, log_sums

    def backward(
        self,
        qkv: Tensor,
        seed: Tensor | None,
        log_sums: Tensor,
        grad: Tensor,
        context: Any = None,
        wants_bias: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of ``qkv`` and of the context. A table gets one only if it is wanted."""
        grad_qkv = torch.empty_like(qkv)
        if self._is_cross:
            grad_kv = torch.empty_like(context)
            tensors = qkv, context, None, *self._layout, seed, log_sums, grad, grad_qkv, grad_kv
            self._backward((*tensors, None), self._scalars)
            return grad_qkv, grad_kv
        tensors = qkv, qkv, context, *self._layout, seed, log_sums, grad, grad_qkv, grad_qkv
        if self._has_terms:
            self._backward((*tensors, grad_terms := torch.empty_like(context)), self._scalars)
            return grad_qkv, grad_terms
        # Each sequence has sums of its own, so that the kernels need no atomics.
        sums = context.new_empty(self._sequences, *context.shape) if wants_bias else None
        self._backward((*tensors, sums), self._scalars)
        return grad_qkv, None if sums is None else sums.sum(0, dtype=torch.float32)
