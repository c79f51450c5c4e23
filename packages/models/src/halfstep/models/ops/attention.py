"""Attention on packed sequences: ``dropout(softmax(scale * Q K^T + bias)) V``.

Causal attention is a window that ends at the query.
A query with no key in its window gives zeros, and takes no part in any gradient.
The dropout mask is that of ``core/dropout.py``, with a row ``row * heads + head`` for each query
and a column for each key.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep import backend_for
from halfstep.core.backends import Backends, probe_values
from halfstep.core.op import Tensors, define_op
from halfstep.models.ops import attention_cuda, attention_simd, attention_torch
from halfstep.models.ops.attention_kernels import BoundKernels
from halfstep.models.ops.attention_operands import AttentionOperands, empty_outputs

__all__ = ["ATTENTION", "AttentionOperands", "BoundKernels", "bind_kernels"]


def _probe(backend: Any, like: AttentionOperands) -> Tensors:
    device, dtype = like.qkv.device, like.qkv.dtype
    head_size = min(like.head_size, attention_cuda.MOST_HEAD_BYTES // dtype.itemsize)

    def values(rows: int, columns: int, seed: int, dtype: torch.dtype = dtype) -> Tensor:
        drawn = probe_values(rows, columns, seed=seed, device=device, dtype=dtype)
        # torch may be set to multiply fp32 matrices in TF32.
        return drawn.double() if backend is attention_torch else drawn

    operands = AttentionOperands(
        qkv=values(22, (3 if like.source_spans is None else 1) * 2 * head_size, seed=0),
        context=None if like.bias is None else values(2, 2 * 51 - 1, 2, torch.float32),
        spans=torch.tensor([[0, 3, 3], [3, 19, 17]], device=device),
        seed=None if like.seed is None else torch.full_like(like.seed, 0x123456789ABCDEF),
        heads=2,
        max_seqlen=19,
        p=0.0 if like.seed is None else 0.25,
        scale=head_size**-0.5,
    )
    if like.kv_heads:
        operands = operands._replace(qkv=values(22, 4 * head_size, seed=0), kv_heads=1)
    if like.positions is not None:  # with holes, and a last row that sees no key
        positions = torch.tensor([0, 1, 2, *range(1, 34, 2), 4, 50], device=device)
        operands = operands._replace(positions=positions, before=9, after=4)
    if like.buckets is not None:
        terms, buckets = values(4 * 22, 26, 2, torch.float32), torch.arange(101, device=device) // 4
        terms = terms.view(4, 22, 26)
        operands = operands._replace(context=terms, buckets=buckets, before=50, after=50)
    if like.source_spans is not None:
        spans = torch.tensor([[0, 23, 21], [23, 5, 5]], device=device)
        context = values(28, 2 * 2 * head_size, seed=2)
        operands = operands._replace(context=context, source_spans=spans, max_source_keys=21)
    output, log_sums = backend.forward(operands)
    grad = values(22, 2 * head_size, seed=1)
    wanted = True, like.context is not None
    grad_qkv, grad_context = backend.backward(operands, [log_sums], grad, wanted)
    results = [output.to(dtype), log_sums.float(), grad_qkv.to(dtype)]
    return results if like.context is None else [*results, grad_context.to(like.context.dtype)]


ATTENTION = define_op(
    name="packed_attention",
    operands=AttentionOperands,
    differentiable=2,
    backends=Backends("attention", torch=attention_torch, cuda=attention_cuda, simd=attention_simd),
    composite=attention_torch.composite,
    empty_outputs=empty_outputs,
    saved_count=1,  # the log-sum-exp; the weights and the mask are recomputed
    probe=_probe,
)


def bind_kernels(like: AttentionOperands) -> BoundKernels | None:
    """The op's kernels, for 16-byte-aligned operands like these. None if PyTorch must take them."""
    if backend_for(like.qkv) == "cuda" and not attention_cuda.fits(like):
        return None
    return ATTENTION.backends.run(ATTENTION.choose(like), _bind, like)  # type: ignore[no-any-return]


def _bind(backend: Any, like: AttentionOperands) -> Any:
    return None if backend is attention_torch else backend.bind(like)
