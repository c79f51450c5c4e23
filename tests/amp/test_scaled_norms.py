"""The multi-tensor op that takes norms, finds inf and NaN, and unscales."""

import math
from unittest import mock

import pytest
import torch
from torch import bfloat16, float16, float32

from halfstep.amp.kernels.norms import scaled_norms
from tests.amp.reference import check_scaled_norms
from tests.support.compare import DTYPES
from tests.support.layouts import LAYOUTS

SHAPES = [(), (3, 0, 5), (3,), (19, 40), (2, 16387)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("multiplier", [None, 2.0**-16, 3.0])
@pytest.mark.parametrize("stores", [False, True])
def test_matches_float64(backend, dtype, multiplier, stores):
    sources = [backend.randn(*shape, dtype=dtype) for shape in SHAPES]
    targets = [backend.randn(*shape) for shape in SHAPES] if stores else None
    check_scaled_norms(sources, targets, multiplier)
    backend.assert_ran("amp/scaled_norms", *(["amp/add_tile_sums"] if backend.is_cuda else []))


def test_in_place(backend):
    sources = [backend.randn(*shape) for shape in SHAPES]
    check_scaled_norms(sources, sources, 0.3)


def test_values_whose_squares_are_subnormal(backend):
    norms = scaled_norms([torch.full((4,), 1e-20, device=backend.device)]).values
    assert norms.item() == pytest.approx(2e-20, rel=1e-4, abs=0)


def test_lazy_signs_and_conjugates(backend):
    source = torch.view_as_complex(backend.randn(9, 2))
    target, multiplier = torch.zeros_like(source).conj(), torch._neg_view(backend.randn())
    for given in (source, source.conj()):
        assert torch.equal(scaled_norms([given]).values, scaled_norms([source]).values)
        scaled_norms([given], [target], multiplier)
        torch.testing.assert_close(target, given * multiplier, rtol=0, atol=0)


def test_many_tensors_share_a_launch(backend):
    sources = [backend.randn(number % 23, dtype=float16) for number in range(300)]
    check_scaled_norms(sources, [source.float() for source in sources], 0.5)
    if backend.has_kernels:
        assert set(backend.launches.values()) == {3 if backend.is_cuda else 1}


def test_mixed_dtypes_and_a_tensor_larger_than_a_chunk(backend):
    sizes = {float16: 2**19 + 77, float32: 9, bfloat16: 5}
    sources = [backend.randn(size, dtype=dtype) for dtype, size in [*sizes.items(), (float16, 3)]]
    check_scaled_norms(sources, [source.float() for source in sources], 0.5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("of", ["source", "target", "in place"])
def test_any_layout(backend, layout, of):
    plain, special = backend.randn(7, 9, 12), LAYOUTS[layout](backend.randn(7, 9, 12))
    memory = special.new_empty(0).set_(special.untyped_storage())
    filler = memory.isnan()
    check_scaled_norms(
        [plain if of == "target" else special], [plain if of == "source" else special], 3
    )
    assert torch.equal(memory.isnan(), filler)
    backend.assert_ran("amp/scaled_norms")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
def test_one_bad_element_is_found_anywhere(backend, dtype, poison):
    sources = [backend.randn(16384 + 11, dtype=dtype) for _ in range(6)]
    for source, index in zip(sources, (0, 4095, 16383, 16384, -1), strict=False):
        source[index] = poison
    assert scaled_norms(sources).in_order().isfinite().tolist() == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("dtype", "value", "multiplier"),
    [(float16, 6e4, None), (float32, 1e38, None), (bfloat16, 1e38, 0.5), (float32, 3e38, 4.0)],
)
def test_squares_do_not_overflow(backend, dtype, value, multiplier):
    check_scaled_norms(
        [torch.full((4,), value, dtype=dtype, device=backend.device)], None, multiplier
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_path_of_an_accelerator(dtype):
    sources = [torch.randn(shape).to(dtype) for shape in SHAPES]
    sources[2].fill_(torch.finfo(dtype).max / 2)
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch("halfstep.core.chunks.chunk_elements", return_value=1000),
    ):
        check_scaled_norms(sources, [torch.empty(source.shape) for source in sources], 0.5)


@pytest.mark.parametrize(
    ("source", "target", "error", "text"),
    [
        (torch.ones(3), torch.ones(4), ValueError, "target must have shape"),
        (torch.ones(3), torch.ones(3, device="meta"), ValueError, "target is on meta"),
        (torch.ones(3).int(), torch.ones(3), TypeError, "gradient must be float16"),
    ],
)
def test_mismatches_never_reach_a_kernel(backend, source, target, error, text):
    good = backend.randn(3)
    target = target if target.is_meta else target.to(backend.device)
    with pytest.raises(error, match=text):
        scaled_norms([good, source.to(backend.device)], [good, target])
    assert not +backend.launches
