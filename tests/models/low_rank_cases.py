"""An adapter's three products, against float64."""

import torch

from halfstep.core.dropout import keep_rule
from halfstep.models.ops.low_rank import low_rank_for
from halfstep.models.ops.masks import masks_for

# Rows, their width, the adapter's columns, its rank and its dropout.
CASES = [(1, 1, slice(0, 1), 1, 0), (50, 77, slice(5, 70), 11, 0), (277, 43, slice(0, 43), 8, 0.3)]


def assert_near(actual, expected, tolerance):
    bound = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=bound)


def check_low_rank(backend, dtype, rows, stride, columns, rank, p):
    matrix, width = backend.randn(rows, stride, dtype=dtype), columns.stop - columns.start
    products, seed = low_rank_for(matrix[:0], columns, p, dtype), None
    down, low = (
        backend.randn(*shape, dtype=products.dtype) for shape in ((rank, width), (rows, rank))
    )
    mask = torch.ones(rows, width, dtype=torch.float64)
    if p:
        seed = torch.tensor([12345], device=backend.device)
        mask *= masks_for(matrix)(seed, p, slice(0, rows), width).cpu() * keep_rule(p)[1]
    whole, weight, narrow = (each.cpu().double() for each in (matrix, down, low))
    dropped, tolerance = whole[:, columns] * mask, 8 * torch.finfo(dtype).eps
    total = whole.clone()
    total[:, columns] += narrow @ weight * mask
    for is_up, own in ((False, down), (True, down.T.contiguous())):
        assert_near(
            products.project(matrix, seed, own, 0.7, is_up), 0.7 * dropped @ weight.T, tolerance
        )
        assert_near(products.add(matrix.clone(), seed, own, low, is_up), total, tolerance)
        gradient = products.gradient(matrix, seed, low, torch.float32, is_up)
        assert gradient.is_contiguous()
        assert_near(gradient.T if is_up else gradient, narrow.T @ dropped, tolerance)
    if backend.name == "simd":
        backend.assert_ran(*(f"models/low_rank_{name}" for name in ("project", "add", "gradient")))
