"""A linear layer's three products, against float64."""

import pytest
import torch

from halfstep.core.cpu import half_matmul
from halfstep.models.ops.linear import linear
from halfstep.models.ops.product import best_row_multiple, products_for
from tests.models.op_reference import assert_rounded_once, check_linear


@pytest.fixture(autouse=True)
def no_matrix_hardware(monkeypatch):
    monkeypatch.setattr(half_matmul, "has_matrix_hardware", lambda dtype: False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "features", "outputs"),
    [
        (1, 1, [1]),
        (0, 8, [8]),
        (5, 17, [33, 7, 130]),  # pieces that end inside a tile
        (21, 801, [40]),  # several blocks of the sum
        (3100, 9, [24]),  # more rows than are widened at once, and a long sum in backward
    ],
)
@pytest.mark.parametrize("weight_dtype", [None, torch.float32])
def test_output_and_gradients(backend, dtype, rows, features, outputs, weight_dtype):
    check_linear(backend, rows, features, outputs, dtype, weight_dtype)
    if rows:
        backend.assert_ran("models/product" if backend.name == "simd" else "models/column_sums")


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def dtype_on_this_cpu(request, monkeypatch, no_matrix_hardware):
    """bf16 is multiplied in pairs, if this CPU can."""
    in_pairs = request.param is torch.bfloat16 and half_matmul.has_bf16_vectors_only()
    monkeypatch.setattr(half_matmul, "has_matrix_hardware", lambda dtype: in_pairs)
    return request.param


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
@pytest.mark.parametrize(("has_amx", "runs"), [(False, True), (True, False)])
def test_only_a_matrix_unit_takes_bf16_from_the_kernel(backend, has_amx, runs, monkeypatch):
    features = {"avx512_bf16": True, "amx_bf16": has_amx}
    monkeypatch.setattr(half_matmul, "has_matrix_hardware", lambda dtype: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    weight = torch.ones(4, 4, dtype=torch.bfloat16)
    assert products_for(weight).reads_in_place([weight, weight], []) == runs
    assert best_row_multiple(weight) == (1 if runs else 16)


def test_adding_to_a_gradient(backend, dtype_on_this_cpu):
    shapes = [(13, 400), (400, 35), (13, 35)]
    grad, weight, total = (backend.randn(*shape, dtype=dtype_on_this_cpu) for shape in shapes)
    expected = (total.double() + grad.double() @ weight.double()).cpu()
    assert products_for(grad).input_gradient(grad, [weight], total) is total
    assert_rounded_once(total, expected)
    backend.assert_ran(*["models/product"] * (backend.name == "simd"))


def test_an_overflow_stays_in_its_row(backend, dtype_on_this_cpu):
    input, weight = (backend.randn(rows, 20, dtype=dtype_on_this_cpu) for rows in (13, 35))
    input[12, 19] = torch.inf
    assert linear(input, weight).isfinite().sum(1).tolist() == [35] * 12 + [0]
    backend.assert_ran(*["models/product"] * (backend.name == "simd"))


def test_operands_that_disagree_get_torchs_error(backend):
    input = backend.randn(3, 8).half()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(input, backend.randn(4, 9).half())
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        linear(input, backend.randn(4, 8))
