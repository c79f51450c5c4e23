"""The norms on queries and keys, on every backend."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64
from torch.utils.flop_counter import FlopCounterMode

from halfstep.models.ops.head_norms import HeadNormOperands
from tests.models.head_norm_cases import (
    EPS,
    HEADS,
    KV_HEADS,
    assert_all_close,
    bound_passes,
    called,
    case_of,
    exact_passes,
    norms_of,
)
from tests.support.compare import assert_close
from tests.support.layouts import LAYOUTS, leaves


@pytest.mark.parametrize(
    ("size", "dtype", "weight_dtypes", "adds_one"),
    [
        (128, bfloat16, (float32, float32), False),
        (256, float16, (float16, float16), True),
        (24, float16, (float16, float16), False),
        (37, float32, (bfloat16, float32), False),
    ],
)
def test_sizes_and_dtypes(backend, size, dtype, weight_dtypes, adds_one):
    inputs, grad = case_of(backend, 35, size, dtype, weight_dtypes)
    expected = exact_passes(inputs, grad, adds_one)
    assert_all_close(results := called(inputs, grad, adds_one), expected)
    assert [each.dtype for each in results] == [dtype, dtype, *weight_dtypes]
    assert_all_close(bound_passes(inputs, grad, adds_one), expected)
    backend.assert_ran("models/head_norms")


@pytest.mark.parametrize(("rows", "size", "dtype"), [(3, 264, bfloat16), (3, 8, float64)])
def test_what_a_kernel_may_lack(backend, rows, size, dtype):
    inputs, grad = case_of(backend, rows, size, dtype)
    assert_all_close(bound_passes(inputs, grad), exact_passes(inputs, grad))


def test_no_rows(backend):
    output, _, *grads = called(*case_of(backend, 0, 128, bfloat16))
    assert output.shape == (0, 1280)
    assert not any(each.any() for each in grads)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_autocast(backend, layout):
    inputs, grad = case_of(backend, 3, 128, bfloat16)
    inputs, grad = [*map(LAYOUTS[layout], inputs)], LAYOUTS[layout](grad)
    given = [each.clone() for each in (*inputs, grad)]
    with torch.autocast(backend.device.type, float16):
        results = called(inputs, grad)
    assert_all_close(results, exact_passes(inputs, grad))
    assert all(map(torch.equal, given, (*inputs, grad)))
    backend.assert_ran("models/head_norms")


@pytest.mark.parametrize("wanted", [(False, False), (False, True)])
def test_frozen_weights(backend, wanted):
    inputs, grad = case_of(backend, 3, 128, bfloat16)
    results = bound_passes(inputs, grad, wanted=wanted)
    assert [each is not None for each in results[2:]] == [*wanted]
    for ours, theirs in zip(results, exact_passes(inputs, grad), strict=True):
        if ours is not None:
            assert_close(ours, theirs)


def test_zeros_and_the_largest_fp16(backend):
    inputs, grad = case_of(backend, 3, 24, float16, (float16, float16))
    inputs[0][0], inputs[0][1] = 0, 65504
    assert_all_close(called(inputs, grad), exact_passes(inputs, grad))


@pytest.mark.extended
def test_a_long_sum_is_in_fp32(backend):
    """With so many rows, a block of the CUDA kernel takes more of them."""
    inputs, grad = case_of(backend, 2100, 136, bfloat16, (bfloat16, bfloat16))
    inputs[0].fill_(1), grad.fill_(1)
    assert_all_close(bound_passes(inputs, grad)[2:], exact_passes(inputs, grad)[2:])
    backend.assert_ran("models/head_norms")


def test_a_dispatch_mode_keeps_its_input(backend):
    (qkv, *weights), grad = case_of(backend, 3, 128, bfloat16)
    bound, given = norms_of(*weights).bind(qkv[:0]), qkv.clone()
    with FlopCounterMode(display=False):
        output, _ = bound.forward(qkv, weights)
    assert torch.equal(qkv, given)
    assert_close(output, exact_passes([qkv, *weights], grad)[0])


def test_double_backward():
    def normed(qkv, *weights):
        return norms_of(*weights, adds_one=True)(qkv)

    inputs = leaves(torch.randn(2, 30), *torch.randn(2, 3), dtype=float64)
    assert torch.autograd.gradcheck(normed, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(normed, inputs, fast_mode=True)


def test_the_registered_op(backend):
    inputs, _ = case_of(backend, 3, 128, bfloat16)
    operands = HeadNormOperands(*leaves(*inputs), HEADS, KV_HEADS, *EPS)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.halfstep.head_norms, tuple(operands), test_utils=checks)
    backend.assert_ran("models/head_norms")


def test_what_does_not_fit():
    norms = norms_of(*torch.ones(2, 4))
    centered = norms._replace(key=norms.key._replace(centered=True))
    for part, width, message in [
        (norms, 41, "41 features"),
        (norms, 50, "50"),
        (centered, 40, "RMS"),
    ]:
        assert part.bind(torch.ones(0, width)) is None
        with pytest.raises(ValueError, match=message):
            part(torch.ones(1, width))
