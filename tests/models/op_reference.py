"""The ops of fused layers in float64, and the checks that every case goes through."""

import itertools

import torch
import torch.nn.functional as F

from halfstep.core import dropout
from halfstep.models.ops.attention import ATTENTION, AttentionOperands
from halfstep.models.ops.column_sums import column_sums
from halfstep.models.ops.linear import Linear
from halfstep.models.ops.rotary import ROTARY, RotaryOperands
from halfstep.models.ops.rows import take_rows
from tests.support.compare import assert_close
from tests.support.layouts import leaves

SEED = 0x7123456789ABCDEF


def spans_of(sequences, device):
    firsts = itertools.accumulate((rows for rows, _ in sequences), initial=0)
    spans = [(first, *sequence) for first, sequence in zip(firsts, sequences, strict=False)]
    return torch.tensor(spans, dtype=torch.int64, device=device).reshape(-1, 3)


def attention_operands(
    qkv, sequences, heads, p=0.0, scale=None, window=None, context=None, source=None
):
    """`sequences` has the rows and the keys of each, and `source` the same for cross-attention.

    `window` is (positions, before, after). `context` is the source's keys and values, or a bias.
    """
    spans, longest = spans_of(sequences, qkv.device), max(sequences, default=[0])[0]
    seed = torch.tensor([SEED], device=qkv.device) if p else None
    window = (window[0].to(qkv.device), *window[1:]) if window else ()
    operands = AttentionOperands(qkv, context, spans, seed, heads, longest, p, 1.0, *window)
    if source:
        spans, most = spans_of(source, qkv.device), max(keys for _, keys in source)
        operands = operands._replace(source_spans=spans, max_source_keys=most)
    return operands._replace(scale=scale or operands.head_size**-0.5)


def exact_attention(
    qkv, sequences, heads, p, scale=None, window=None, kept=None, context=None, source=None
):
    """`kept` is [rows, heads, keys], and by default the mask that the kernels draw from SEED."""
    queries, pairs = (qkv, context) if source else qkv.tensor_split([qkv.shape[1] // 3], 1)
    bias, source = None if source else context, source or sequences
    if kept is None:
        kept = dropout.kept(torch.tensor([SEED]), p, slice(0, len(qkv) * heads), max(source)[0])
    factors = kept.reshape(len(qkv), heads, -1).double() * dropout.keep_rule(p)[1]
    positions, before, after = window or (torch.zeros(len(qkv)), 0, 0)
    parts = [t.split([rows for rows, _ in sequences]) for t in (queries, factors, positions)]
    pairs = pairs.split([rows for rows, _ in source])
    outputs = []
    for q, factor, at, kv, (_, keys) in zip(*parts, pairs, source, strict=True):
        k, v = kv[:keys].unflatten(1, (2, heads, -1)).unbind(1)
        scores = torch.einsum("qhd,khd->qhk", q.unflatten(1, k.shape[1:]), k)
        scores = scores * (scale or k.shape[-1] ** -0.5)
        distance = at[:keys] - at[:, None] if window else torch.zeros(1, 1)
        if bias is not None:
            scores = scores + bias[:, distance + bias.shape[1] // 2].transpose(0, 1)
        visible = ((-before <= distance) & (distance <= after))[:, None]
        weights = scores.where(visible, -1e300).softmax(-1) * visible * factor[..., :keys]
        outputs.append(torch.einsum("qhk,khd->qhd", weights, v).flatten(1))
    return torch.cat(outputs)


def check_attention(
    backend, sequences, heads, size, dtype, p=0.0, layout=lambda t: t, bias=None, **options
):
    """The options are those of `attention_operands`."""
    rows, width, source = sum(rows for rows, _ in sequences), heads * size, options.get("source")
    shapes = (
        [(rows, width), (sum(n for n, _ in source), 2 * width)] if source else [(rows, 3 * width)]
    )
    inputs = [layout(backend.randn(*shape, dtype=dtype)) for shape in shapes]
    inputs = leaves(*inputs, *[] if bias is None else [layout(bias)])
    exact = leaves(*inputs, dtype=torch.float64)
    context, exact_context = (each[1] if each[1:] else None for each in (inputs, exact))
    grad = layout(backend.randn(rows, width, dtype=dtype))
    operands = attention_operands(inputs[0], sequences, heads, p, context=context, **options)
    output = ATTENTION(operands)
    output.backward(grad)

    expected = exact_attention(exact[0], sequences, heads, p, context=exact_context, **options)
    expected.backward(grad.cpu().double())
    assert output.dtype == dtype
    assert_close(output, expected)
    for input, twin in zip(inputs, exact, strict=True):
        assert_close(input.grad, twin.grad)
    is_key = torch.cat([torch.arange(rows) < keys for rows, keys in source or sequences])
    assert not (context if source else inputs[0]).grad.cpu()[~is_key, -2 * width :].any()
    sees_none = ~expected.any(1)
    assert not output.cpu()[sees_none].any()
    assert not inputs[0].grad.cpu()[sees_none, :width].any()


def ungrouped(qkv, heads, kv_heads):
    """With a copy of its key and its value for each head."""
    query, *others = qkv.unflatten(1, (heads + 2 * kv_heads, -1)).split([heads, *[kv_heads] * 2], 1)
    copies = (each.repeat_interleave(heads // kv_heads, 1) for each in others)
    return torch.cat([query, *copies], 1).flatten(1)


def check_grouped(backend, sequences, heads, kv_heads, size, dtype):
    """Causal, with dropout."""
    positions = torch.cat([torch.arange(rows) for rows, _ in sequences])
    options = dict(p=0.1, scale=0.3, window=(positions, len(positions), 0))
    (qkv,) = leaves(backend.randn(len(positions), (heads + 2 * kv_heads) * size, dtype=dtype))
    (exact,) = leaves(qkv, dtype=torch.float64)
    operands = attention_operands(qkv, sequences, heads, **options)
    output = ATTENTION(operands._replace(kv_heads=kv_heads))
    output.backward(grad := backend.randn(*output.shape, dtype=dtype))
    expected = exact_attention(ungrouped(exact, heads, kv_heads), sequences, heads, **options)
    expected.backward(grad.cpu().double())
    assert_close(output, expected)
    assert_close(qkv.grad, exact.grad)


def packed_by(masks):
    """The sequences and the positions, where each one's real tokens come before its padding."""
    sequences = [(len(mask), sum(mask)) for mask in masks]
    positions = torch.cat([torch.tensor(m).argsort(descending=True, stable=True) for m in masks])
    return sequences, positions


def check_window(backend, masks, before, after, heads, size, dtype, p=0.0, biased=False, **options):
    sequences, positions = packed_by(masks)
    bias = backend.randn(heads, 2 * max(sequences)[0] - 1) if biased else None
    window = positions, before, after
    check_attention(backend, sequences, heads, size, dtype, p, bias=bias, window=window, **options)


def exact_rotary(qkv, cos, sin, heads):
    """`cos` and `sin` have a row for each of qkv's."""
    size = cos.shape[1]
    turn = torch.tensor([[0.0, 1.0], [-1.0, 0.0]]).kron(torch.eye(size // 2)).double()
    parts = qkv.split([size] * heads + [qkv.shape[1] - heads * size], 1)
    return torch.cat([*(head * cos + head @ turn * sin for head in parts[:-1]), parts[-1]], 1)


def check_rotary(backend, rows, heads, size, dtype, layout=lambda t: t):
    """The tables are random, so that their two halves differ."""
    (qkv,) = leaves(layout(backend.randn(rows, 3 * heads * size, dtype=dtype)))
    grad = layout(backend.randn(*qkv.shape, dtype=dtype))
    given = qkv.detach().clone(), grad.clone()
    (cos, sin), table_rows = backend.randn(2, 7, size), torch.randint(7, (rows,))
    output = ROTARY(RotaryOperands(qkv, cos, sin, table_rows.to(qkv.device), 2 * heads))
    output.backward(grad)

    (exact,) = leaves(qkv, dtype=torch.float64)
    expected = exact_rotary(exact, *(t.cpu().double()[table_rows] for t in (cos, sin)), 2 * heads)
    expected.backward(grad.cpu().double())
    assert output.dtype == dtype
    assert_close(output, expected)
    assert_close(qkv.grad, exact.grad)
    assert all(map(torch.equal, given, (qkv, grad)))


def check_column_sums(backend, first, second, dtype=None):
    for matrix, sums in zip((first, second), column_sums(first, second, dtype), strict=True):
        if matrix is None:
            assert sums is None
        else:
            assert sums.dtype == (dtype or matrix.dtype)
            exact = matrix.cpu().double()
            assert_close(sums, exact.sum(0), terms=exact.abs().sum(0))
    backend.assert_ran("models/column_sums")


def check_take_rows(backend, input, index):
    inverse = [index.index(row) if row in index else -1 for row in range(len(input))]
    maps = [torch.tensor(m, dtype=torch.int64, device=input.device) for m in (index, inverse)]
    (leaf,) = leaves(input)
    grad = backend.randn(len(index), input.shape[1], dtype=input.dtype)
    output = take_rows(leaf, *maps)
    output.backward(grad)

    for actual, source, rows in [(output, input, index), (leaf.grad, grad, inverse)]:
        expected = source.new_zeros(len(rows), source.shape[1])
        for row, source_row in enumerate(rows):
            if source_row >= 0:
                expected[row] = source[source_row]
        assert actual.dtype == input.dtype
        assert torch.equal(actual, expected)


def assert_rounded_once(actual, expected):
    eps = torch.finfo(actual.dtype).eps
    floor = 1e-5 * expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=eps, atol=floor)


def check_linear(backend, rows, features, outputs, dtype, weight_dtype=None):
    """Weights of another dtype are used under autocast. Each result is rounded once, to its own."""
    shapes = [*((n, features) for n in outputs), *((n,) for n in outputs)]
    leaves = [backend.randn(features, rows, dtype=dtype)]
    leaves += [backend.randn(*shape, dtype=weight_dtype or dtype) for shape in shapes]
    rounds = backend.name not in ("torch", "emulator")  # whose products are torch's, in fp32
    exact = [(t.to(dtype) if rounds else t).cpu().double().requires_grad_() for t in leaves]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    grad, count = backend.randn(rows, sum(outputs), dtype=dtype), len(outputs)
    with torch.autocast(grad.device.type, dtype, enabled=weight_dtype is not None):
        output = Linear(leaves[1 : count + 1], leaves[count + 1 :])(leaves[0].t())
    expected = F.linear(
        exact[0].t(), torch.cat(exact[1 : count + 1]), torch.cat(exact[count + 1 :])
    )
    results = output, *torch.autograd.grad(output, leaves, grad)
    references = expected, *torch.autograd.grad(expected, exact, grad.cpu().double())
    for result, reference in zip(results, references, strict=True):
        assert_rounded_once(result.detach(), reference.detach())
