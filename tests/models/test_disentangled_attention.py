"""Attention's op with DeBERTa's terms for the relative positions, against float64."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from halfstep.core import dropout
from halfstep.models.ops.attention import ATTENTION
from tests.models.op_reference import SEED, attention_operands, packed_by
from tests.support.compare import assert_close
from tests.support.layouts import leaves

KERNELS = ("models/attention_forward", "models/attention_backward")
MASKS = [[1] * 64, [1] * 9 + [0] * 22, [0] * 20 + [1] * 17, [1], [1, 0, 1] + [0] * 15 + [1] * 9]


def exact(qkv, terms, sequences, positions, buckets, p):
    heads, lengths = len(terms) // 2, [rows for rows, _ in sequences]
    kept = dropout.kept(torch.tensor([SEED]), p, slice(0, len(qkv) * heads), max(lengths))
    factors = kept.view(len(qkv), heads, -1).double() * dropout.keep_rule(p)[1]
    parts = [each.split(lengths) for each in (qkv, terms.transpose(0, 1), factors, positions)]
    outputs = []
    for own, its_terms, factor, at, (rows, real) in zip(*parts, sequences, strict=True):
        q, k, v = own.unflatten(1, (3, heads, -1)).unbind(1)
        column, row = buckets[at - at[:, None] + len(buckets) // 2], torch.arange(rows)
        scores = torch.einsum("qhd,khd->qkh", q, k)
        scores = scores + its_terms[row[:, None], :heads, column] + its_terms[row, heads:, column]
        scores = (scores * q.shape[2] ** -0.5).where((row < real)[:, None], -1e300)
        weights = scores.where((row < real)[:, None, None], 0).softmax(1)
        outputs.append(torch.einsum("qkh,qhk,khd->qhd", weights, factor[..., :rows], v).flatten(1))
    return torch.cat(outputs)


def check(backend, masks, size, dtype, p, shared):
    """``shared`` distances have one bucket."""
    sequences, positions = packed_by(masks)
    reach, rows = max(sequences)[0] - 1, len(positions)
    buckets = torch.arange(2 * reach + 1).flip(0) // shared
    shapes = (rows, 6 * size), (4, rows, int(buckets[0]) + 1)
    inputs = leaves(backend.randn(*shapes[0], dtype=dtype), backend.randn(*shapes[1]))
    twins, grad = leaves(*inputs, dtype=float64), backend.randn(rows, 2 * size, dtype=dtype)
    window = positions, reach, reach
    operands = attention_operands(inputs[0], sequences, 2, p, window=window, context=inputs[1])
    output = ATTENTION(operands._replace(buckets=buckets.to(backend.device)))
    expected = exact(*twins, sequences, positions, buckets, p)
    output.backward(grad)
    expected.backward(grad.cpu().double())
    assert_close(output, expected)
    for input, twin in zip(inputs, twins, strict=True):
        assert_close(input.grad, twin.grad)


@pytest.mark.parametrize(
    ("size", "dtype", "p", "shared"),
    [(64, float16, 0.0, 1), (128, bfloat16, 0.3, 3), (7, float32, 0.3, 40)],
)
def test_padding_on_either_side_and_in_holes(backend, size, dtype, p, shared):
    check(backend, MASKS, size, dtype, p, shared)
    backend.assert_ran(*KERNELS)


def test_several_blocks(backend):
    masks = [[1] * 203, [0] * 150 + [1] * 70, [1, 1, 0] * 50 + [0] * 40 + [1]]
    check(backend, masks, 8, float32, 0.1, 5)
    assert set(+backend.launches) == {f"{k}.cpp" for k in KERNELS if backend.name == "simd"}
