"""The two storages by themselves, in PyTorch ops."""

import pytest
import torch
from torch import float16

from halfstep.core.optimizer_state.compact_moments import decode, encode, floor_under
from halfstep.core.optimizer_state.remainder import (
    REMAINDER_DTYPES,
    exact_weight,
    joined,
    split,
    store_remainder,
)
from tests.optimizers.compact.states import HALVES, exact, moments, place_of


def every_weight(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("steps", [-128, -127, -1, 0, 1, 127])
def test_any_remainder_leaves_any_weight_as_it_rounds_and_comes_back(dtype, steps):
    weight = every_weight(dtype)
    remainder = torch.full(weight.shape, steps, dtype=torch.int8).view(REMAINDER_DTYPES[dtype])
    expected = exact(weight, {"remainder": remainder})
    same = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(joined(weight, remainder).double(), expected, **same)

    values, has_one = exact_weight(weight, remainder), weight.isfinite() & (weight != 0)
    torch.testing.assert_close(values.to(dtype), weight, **same)
    store_remainder(again := torch.empty_like(remainder), values)
    assert torch.equal(again, remainder * has_one)
    for draw in (0, -1):  # a value that the format holds is not moved by any draw
        new_weight, again = split(joined(weight, remainder), dtype, torch.tensor(draw).int())
        torch.testing.assert_close(new_weight, weight, **same)
        assert torch.equal(again[has_one], remainder[has_one])


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_to_nearest_keeps_eight_more_bits(dtype):
    values = torch.randn(20000) * 10 ** torch.empty(20000).uniform_(-6, 3)
    values = values[values.to(dtype) != 0]
    store_remainder(remainder := torch.empty_like(values, dtype=REMAINDER_DTYPES[dtype]), values)
    error = (exact_weight(values.to(dtype), remainder) - values).abs()
    in_steps = error / place_of(values.double(), dtype) * 256
    assert in_steps.max() <= 1 and in_steps.mean() < 0.27


@pytest.mark.parametrize("dtype", HALVES)
def test_over_all_draws_a_weight_is_exactly_right(dtype):
    tiny = [2**-37, 2**-26, 2**-25 - 2**-37, 3 * 2**-26, 2**-14 - 2**-37, 2**-14 + 2**-37]
    values = torch.cat([torch.randn(50), torch.tensor([1 - 2**-24, -1 - 2**-23, *tiny])])
    weight, remainder = split(values.expand(4096, -1), dtype, torch.arange(4096).int()[:, None])
    assert torch.equal(exact(weight, {"remainder": remainder}).mean(0), values.double())


@pytest.mark.parametrize(
    ("decades", "precision"), [(0.1, 2**-9), (2, 2**-4), (12, 2**-2), (18, 2**-1)]
)
def test_the_error_of_a_second_moment_is_relative_and_follows_its_block(decades, precision):
    second = 100 ** torch.empty(40, 64).uniform_(-decades / 2, decades / 2)
    first = second.sqrt() * torch.randn(40, 64)
    words, scales = encode(first, second, floor=0)
    (new_first, _), (new_second, _) = moments({"moments": words, "moment_scales": scales})
    assert ((new_second / second - 1).abs() <= precision / 2).all()
    assert ((new_first / new_second.sqrt() - first / second.sqrt()).abs() < 0.13).all()
    decoded = decode(words, scales[:, None])
    for actual, expected in zip(decoded, (new_first, new_second), strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=2**-22, atol=0)


def test_elements_under_the_floor_cost_their_neighbours_no_precision():
    second = torch.rand(1, 64) + 1
    second[0, :3] = torch.tensor([0, 1e-38, 1e-25])
    words, scales = encode(torch.zeros(1, 64), second, floor_under(1e-24))
    restored = decode(words, scales[:, None])[1]
    assert (restored[0, :3] == 2.0**-80).all()
    assert (restored - second)[0, 3:].abs().max() <= 2**-9


def test_a_remainder_of_another_dtype_is_left_out():
    weight, remainder = torch.randn(9).to(float16), torch.full((9,), 100, dtype=torch.uint8)
    assert torch.equal(exact_weight(weight, remainder), weight.float())
