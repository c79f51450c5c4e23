"""Attention's op with a context: a source's keys and values, or a relative-position bias."""

from unittest import mock

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from halfstep.models.layers.attention.kernel import KernelRoute
from halfstep.models.layers.attention.route import Settings
from halfstep.models.ops.attention import ATTENTION, bind_kernels
from tests.models.attention_cases import batch_of
from tests.models.op_reference import (
    attention_operands,
    check_attention,
    check_window,
    exact_attention,
    packed_by,
)
from tests.support.backends import AVAILABLE, use_backend
from tests.support.compare import assert_close
from tests.support.layouts import LAYOUTS, leaves

KERNELS = ("models/attention_forward", "models/attention_backward")
TARGET = [(11, 11), (1, 1), (17, 9), (0, 0), (33, 33)]
SOURCE = [(5, 5), (64, 64), (90, 20), (7, 6), (3, 1)]
MASKS = [[1] * 64, [1] * 9 + [0] * 22, [0] * 20 + [1] * 17, [1], [1, 0, 1] + [0] * 15 + [1] * 9]
SIZES = [(64, float16, 0.0), (128, bfloat16, 0.3), (26, float16, 0.3), (7, float32, 0.3)]


def assert_only_simd_ran(backend):
    assert set(+backend.launches) == {f"{k}.cpp" for k in KERNELS if backend.name == "simd"}


def small_case(backend, kind, dtype=float32, p=0.3):
    """Operands whose first two are leaves."""
    sequences, positions = packed_by([[1] * 5, [0, 1, 0, 1]])
    if kind == "cross":
        inputs = backend.randn(9, 8, dtype=dtype), backend.randn(10, 16, dtype=dtype)
        options = {"source": [(3, 3), (7, 5)]}
    else:
        inputs = backend.randn(9, 24, dtype=dtype), backend.randn(2, 9, dtype=dtype)
        options = {"window": (positions, 5, 0)}
    qkv, context = leaves(*inputs)
    return attention_operands(qkv, sequences, 2, p, context=context, **options)


def both_passes(operands):
    output = ATTENTION(operands)
    return output, *torch.autograd.grad(output.sum(), operands[:2])


@pytest.mark.parametrize(("size", "dtype", "p"), SIZES)
def test_cross_attention(backend, size, dtype, p):
    check_attention(backend, TARGET, 2, size, dtype, p, source=SOURCE)
    backend.assert_ran(*KERNELS)


def test_many_queries_on_few_keys(backend):
    check_attention(backend, [(200, 200), (65, 3)], 1, 8, float32, 0.1, source=[(3, 2), (9, 9)])
    backend.assert_ran(*KERNELS)


def test_few_queries_on_many_keys(backend):
    source = [(1500, 1500), (200, 193)]
    check_attention(backend, [(30, 30), (2, 2)], 1, 8, float32, 0.1, source=source)
    assert_only_simd_ran(backend)


@pytest.mark.parametrize("after", [0, 64], ids=["causal", "full"])
@pytest.mark.parametrize(("size", "dtype", "p"), SIZES)
def test_a_bias(backend, size, dtype, p, after):
    check_window(backend, MASKS, 64, after, 2, size, dtype, p, biased=True)
    backend.assert_ran(*KERNELS)


@pytest.mark.parametrize("after", [0, 300], ids=["causal", "full"])
def test_a_bias_over_several_blocks(backend, after):
    masks = [[1] * 203, [0] * 150 + [1] * 70, [1, 1, 0] * 50 + [0] * 40 + [1]]
    check_window(backend, masks, 300, after, 2, 8, float32, 0.1, biased=True)
    assert_only_simd_ran(backend)


def test_a_table_far_wider_than_a_sequence(backend):
    positions = torch.tensor([0, 1, 200, 499, *range(480, 500)])
    options = {"bias": backend.randn(2, 999), "window": (positions, 500, 500)}
    check_attention(backend, [(4, 4), (20, 20)], 2, 8, float16, **options)
    backend.assert_ran(*KERNELS)


def test_unaligned_contexts(backend):
    layout = LAYOUTS["offset"]
    check_attention(backend, TARGET, 1, 16, float16, layout=layout, source=SOURCE)
    check_window(backend, MASKS[1:], 64, 0, 1, 16, float16, biased=True, layout=layout)
    backend.assert_ran(*KERNELS)


def test_unscaled_scores_and_a_bias_in_the_hundreds(backend):
    sequences, positions = packed_by([[1] * 21, [0] * 3 + [1] * 10])
    inputs = leaves(4 * backend.randn(34, 3 * 64, dtype=float16), 100 * backend.randn(1, 41))
    options = {"scale": 1.0, "window": (positions, 21, 21)}
    results = both_passes(attention_operands(inputs[0], sequences, 1, context=inputs[1], **options))
    qkv, table = leaves(*inputs, dtype=float64)
    output = exact_attention(qkv, sequences, 1, 0.0, context=table, **options)
    expected = output, *torch.autograd.grad(output.sum(), (qkv, table))
    largest_score = (qkv[:, :64] @ qkv[:, 64:128].T).max().item()
    assert largest_score > 200
    # A score's absolute error is its weight's relative error. Its gradient is a difference of two
    # weights' gradients, which here are sums of a value's elements.
    terms = [exact.abs().max() * largest_score / 16 for exact in expected[:2]]
    terms += [qkv[:, 128:].sum(1).abs().max()]
    for result, exact, size in zip(results, expected, terms, strict=True):
        assert_close(result, exact, terms=size)
    backend.assert_ran(*KERNELS)


def test_the_gradient_of_a_bias_over_thousands_of_tokens(backend):
    """All sequences are alike, so nothing cancels, and a sum in bf16 would stop growing."""
    count, length = 128, 32
    one, table = leaves(backend.randn(length, 24, dtype=bfloat16), backend.randn(1, 2 * length - 1))
    positions, sequences = torch.arange(length), [(length, length)]
    window = positions.repeat(count), length, length
    qkv = one.repeat(count, 1)
    operands = attention_operands(qkv, sequences * count, 1, window=window, context=table)
    one, exact = leaves(one, table, dtype=float64)
    window = positions, length, length
    exact_attention(one, sequences, 1, 0.0, window=window, context=exact).sum().backward()
    grad = both_passes(operands)[2]
    assert grad.dtype == float32
    assert_close(grad, count * exact.grad)
    backend.assert_ran(*KERNELS)


@pytest.mark.parametrize("kind", ["cross", "biased"])
@pytest.mark.parametrize("frozen", ["qkv", "context"])
def test_one_input_is_frozen(backend, kind, frozen):
    operands = small_case(backend, kind)
    expected = both_passes(operands)[2 if frozen == "qkv" else 1]
    getattr(operands, frozen).requires_grad_(False)
    ATTENTION(operands).sum().backward()
    assert torch.equal(operands[frozen == "qkv"].grad, expected)
    backend.assert_ran(*KERNELS)


def test_source_rows_that_are_no_keys_are_not_read(backend):
    operands = small_case(backend, "cross")
    expected = both_passes(operands)
    operands.context.data[8:] = torch.nan
    assert all(map(torch.equal, both_passes(operands), expected))
    backend.assert_ran(*KERNELS)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_overflow_in_a_bias_shows_where_it_is_visible(backend, value):
    operands = small_case(backend, "biased", p=0.0)
    operands.context.data[0, [4 - 3, 4 + 1]] = value
    assert ATTENTION(operands).isnan().any(1).nonzero().flatten().tolist() == [3, 4]
    backend.assert_ran(*KERNELS[:1])


@pytest.mark.parametrize(("keys", "on_cuda"), [(64, True), (65, False)])
def test_only_the_keys_are_limited(backend, keys, on_cuda):
    q, kv = backend.randn(0, 8), backend.randn(0, 16)
    like = attention_operands(q, [(999, 999)], 1, context=kv, source=[(999, keys)])
    assert bool(bind_kernels(like)) == (on_cuda if backend.is_cuda else backend.has_kernels)


@pytest.mark.skipif("simd" not in AVAILABLE, reason="needs the simd extra")
def test_the_gradient_of_a_bias_does_not_depend_on_the_threads():
    sequences, positions = packed_by([[1] * 70, [0] * 30 + [1] * 50])
    qkv, table = leaves(torch.randn(150, 3 * 4 * 32), torch.randn(4, 159))
    operands = attention_operands(qkv, sequences, 4, 0.1, None, (positions, 80, 80), table)
    results = []
    for threads in (1, 3):
        team = mock.patch("halfstep.core.simd._library.team", return_value=(threads, 0))
        with use_backend("simd") as backend, team:
            results.append(both_passes(operands))
            backend.assert_ran(*KERNELS)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("kind", ["cross", "biased"])
def test_double_backward(kind):
    with use_backend("torch") as backend:
        operands = small_case(backend, kind, float64)

        def attend(qkv, context):
            return ATTENTION(operands._replace(qkv=qkv, context=context))

        assert torch.autograd.gradcheck(attend, operands[:2], fast_mode=True)
        assert torch.autograd.gradgradcheck(attend, operands[:2], fast_mode=True)


@pytest.mark.parametrize("kind", ["cross", "biased"])
def test_a_differentiated_backward_has_the_kernels_mask(backend, kind):
    operands = small_case(backend, kind)
    grads = torch.autograd.grad(ATTENTION(operands).sum(), operands[:2], create_graph=True)
    torch.testing.assert_close(grads, both_passes(operands)[1:])
    assert all(grad.requires_grad for grad in grads)
    backend.assert_ran(*KERNELS)


@pytest.mark.parametrize("kind", ["cross", "biased"])
def test_the_registered_op(backend, kind):
    operands, op = small_case(backend, kind), torch.ops.halfstep.packed_attention
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(op, tuple(operands), test_utils=checks)
    grads = torch.autograd.grad(op(*operands)[0].sum(), operands[:2])
    assert all(map(torch.equal, grads, both_passes(operands)[1:]))
    backend.assert_ran(*KERNELS)


@pytest.mark.parametrize("backend", ["simd", "emulator", "cuda"], indirect=True)
def test_the_route_checks_a_table_and_skips_a_frozen_one(backend):
    packing = batch_of([[1] * 5], False, backend.device).packing
    qkv, table = backend.randn(5, 24), backend.randn(2, 9)
    route = KernelRoute.bind(qkv[:0], packing, Settings(2, 4, 0.0, 1.0, None, biased=True))
    for wrong in (table[:, 1:], table.half()):
        with pytest.raises(ValueError, match=r"context must be \[2, 9\] in torch.float32"):
            route.forward(qkv, None, wrong)
    output, saved = route.forward(qkv, None, table)
    assert route.backward(saved, None, output, False)[1:] == (None, None)
    table.requires_grad_()
    assert route.backward(saved, None, output, False)[2].any()
    backend.assert_ran(*KERNELS)
