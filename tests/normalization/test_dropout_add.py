import math

import pytest
import torch
from torch import bfloat16, float16, float32
from torch.utils.checkpoint import checkpoint

from halfstep.core import dropout
from halfstep.normalization import dropout_add_layer_norm, layer_norm
from tests.normalization.reference import check_norm
from tests.support.layouts import leaves, saved_for_backward


def observed_mask(backend, p, rows=512, width=760):
    """Kept ones come out above the row's mean, and dropped ones below it."""
    ones = torch.ones(rows, width, device=backend.device)
    mask = dropout_add_layer_norm(ones, torch.zeros_like(ones), width, p=p) > 0
    backend.assert_ran("normalization/forward")
    return mask.cpu().double()


@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "width"),
    [
        (float16, float16, 760),
        (bfloat16, bfloat16, 1032),
        (float32, float32, 764),
        (float16, float32, 760),
        (float16, bfloat16, 37),
        (float16, float16, 32776),
    ],
)
@pytest.mark.parametrize("p", [0.0, 0.1])
def test_matches_float64(backend, dtype, residual_dtype, width, p):
    input, residual = (backend.randn(2, 5, width, dtype=d) for d in (dtype, residual_dtype))
    weight, bias = (backend.randn(width, dtype=dtype) for _ in range(2))
    check_norm(backend, input, weight, bias, residual=residual, p=p)


def test_mask_across_chunks_and_blocks(backend):
    input, residual = backend.randn(2, 2100, 760, dtype=float16)
    check_norm(backend, input, *backend.randn(2, 760, dtype=float16), residual=residual, p=0.1)


@pytest.mark.parametrize(
    ("word", "key", "expected"),
    [
        (0, 0, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        (0xFFFFFFFF, -1, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
    ],
)
def test_generator_gives_the_known_answers_of_random123(word, key, expected):
    words = dropout.philox([torch.tensor([word])] * 4, torch.tensor([key]))
    assert [int(word) & 0xFFFFFFFF for word in words] == expected


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_statistics(backend, p):
    """Every estimate lies within 5 standard errors of what independent draws give."""
    mask, other = observed_mask(backend, p), observed_mask(backend, p)
    z, z_other = ((m - (1 - p)) / math.sqrt(p * (1 - p)) for m in (mask, other))
    products = [z, z * z_other, z[1:] * z[:-1], *(z[:, k:] * z[:, :-k] for k in (1, 2, 8))]
    for product in products:
        assert abs(product.mean()) < 5 / math.sqrt(product.numel())
    for dim in (0, 1):
        scores = z.sum(dim) / math.sqrt(z.shape[dim])
        assert scores.abs().max() < 5
        assert abs(scores.square().mean() - 1) < 5 * math.sqrt(2 / len(scores))


@pytest.mark.parametrize("p", [1e-7, 0.1, 1 - 1e-4, 1 - 1e-7])
def test_the_scale_is_that_of_the_share_really_kept(backend, p):
    """The input's gradient is the residual's times the mask and the scale."""
    input, residual = leaves(
        torch.zeros(2048, 512, device=backend.device), backend.randn(2048, 512)
    )
    dropout_add_layer_norm(input, residual, 512, p=p).backward(backend.randn(2048, 512))
    factors = (input.grad / residual.grad).double().nan_to_num(1)
    kept = int(factors.count_nonzero())
    assert abs(factors.mean() - 1) < 4 * math.sqrt(1 / kept - 1 / factors.numel()) + 1e-6
    backend.assert_ran("normalization/backward")


def test_mask_follows_manual_seed(backend):
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(observed_mask(backend, 0.5, rows=4))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_draws_the_same_mask(backend, reentrant):
    def block(input, residual, weight):
        return dropout_add_layer_norm(input, residual, 760, weight, p=0.5)

    values = [backend.randn(*shape) for shape in [(4, 760), (4, 760), (760,)]]
    results = []
    for run in (block, lambda *t: checkpoint(block, *t, use_reentrant=reentrant)):
        tensors = leaves(*values)
        torch.manual_seed(1)
        output = run(*tensors)
        output.square().sum().backward()
        results.append([output, *(tensor.grad for tensor in tensors)])
    assert all(map(torch.equal, *results))
    backend.assert_ran("normalization/backward")


def test_evaluation_and_the_ends_of_p(backend):
    input, residual = backend.randn(2, 4, 760)
    state = torch.get_rng_state()
    evaluated = dropout_add_layer_norm(input, residual, 760, p=0.5, training=False)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(evaluated, layer_norm(input + residual, 760))
    all_dropped = dropout_add_layer_norm(input, residual, 760, p=1.0)
    assert torch.equal(all_dropped, layer_norm(residual, 760))
    backend.assert_ran("normalization/forward")


def test_the_sum_is_not_rounded_to_fp16(backend):
    input = (backend.randn(4, 760) * 1000 + 40000).half()
    check_norm(backend, input, None, None, residual=input.flip(1))


def test_input_and_residual_may_be_one_tensor(backend):
    once, twice = leaves(*[backend.randn(4, 760)] * 2)
    grad = backend.randn(4, 760)
    dropout_add_layer_norm(once, once, 760).backward(grad)
    layer_norm(twice * 2, 760).backward(grad)
    assert torch.equal(once.grad, twice.grad)


def test_saves_neither_mask_nor_sum(backend):
    input, residual = leaves(*backend.randn(2, 4, 760))
    saved = saved_for_backward(lambda: dropout_add_layer_norm(input, residual, 760, p=0.1))
    new = [t for t in saved if t.data_ptr() not in (input.data_ptr(), residual.data_ptr())]
    assert sum(t.numel() for t in new) == 2 * 4 + 1
