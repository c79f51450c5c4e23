import math

import pytest
import torch

from halfstep.core.cpu import cpu_matmul
from tests.support.compare import assert_close
from tests.support.layouts import LAYOUTS


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("beta", "alpha"), [(0, 1), (1, 1), (0, -2), (0.5, 3)])
def test_onednn_matches_float64(onednn_calls, monkeypatch, layout, beta, alpha):
    monkeypatch.setattr(cpu_matmul, "MOST_BLOCK_ELEMENTS", 0)  # several blocks
    total, left, right = (LAYOUTS[layout](torch.randn(s)) for s in [(33, 19), (33, 21), (21, 19)])
    expected = total.double().addmm(left.double(), right.double(), beta=beta, alpha=alpha)
    if beta == 0:
        total.fill_(math.nan)
    assert cpu_matmul.add_matmul_(total, left, right, beta, alpha) is total
    assert_close(total, expected)
    assert len(onednn_calls) == 3
    assert all(w.is_contiguous() or w.t().is_contiguous() for w in onednn_calls)


def test_turning_onednn_off_is_honoured(onednn_calls):
    total, left, right = torch.randn(3, 32, 32)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        cpu_matmul.add_matmul_(total, left, right, 0)
    assert_close(total, left.double() @ right.double())
    assert not onednn_calls


def test_padded_sizes_are_few_and_near():
    sizes = {size: cpu_matmul.padded_size(size) for size in range(1, 3073)}
    assert all(size <= padded < size + max(16, size / 8) for size, padded in sizes.items())
    assert len(set(sizes.values())) <= 44
    assert all(sizes[width] == width for width in (128, 384, 768, 1024, 1280, 2304, 3072))
