import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32

from halfstep.normalization import dropout_add_layer_norm, layer_norm, rms_norm
from tests.normalization.reference import check_norm
from tests.support.compare import DTYPES, assert_close
from tests.support.layouts import LAYOUTS, leaves


def operands(backend, shape, dtype, weight_dtype=None):
    weight, bias = (backend.randn(shape[-1], dtype=weight_dtype or dtype) for _ in range(2))
    return backend.randn(*shape, dtype=dtype) * 2 + 0.5, weight, bias


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [3, 760, 1032])
@pytest.mark.parametrize("rms", [False, True])
def test_each_dtype(backend, dtype, width, rms):
    input, weight, bias = operands(backend, (3, 13, width), dtype)
    check_norm(backend, input, weight, None if rms else bias, rms=rms)


# From one thread for a row to a whole block, then streamed backward, then streamed both ways.
@pytest.mark.parametrize("width", [1, 8, 40, 128, 768, 1001, 4104, 8192, 8200, 32768, 32776, 8197])
def test_each_launch_plan(backend, width):
    check_norm(backend, *operands(backend, (5, width), float16))


@pytest.mark.parametrize(("rows", "width"), [(9000, 8), (2100, 760), (300, 8200)])
def test_more_rows_than_the_grid_holds(backend, rows, width):
    check_norm(backend, *operands(backend, (rows, width), float16))


def test_an_rms_norm_s_blocks_take_several_turns(backend):
    input, weight, _ = operands(backend, (127, 760), float16)
    check_norm(backend, input, weight, None, rms=True)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(float32, float16), (float16, float32), (bfloat16, float16)]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_mixed_dtypes(backend, dtype, weight_dtype, autocast):
    with torch.autocast(backend.device.type, float16, enabled=autocast):
        check_norm(backend, *operands(backend, (7, 760), dtype, weight_dtype))


@pytest.mark.parametrize(("has_weight", "has_bias"), [(False, False), (True, False), (False, True)])
def test_missing_weight_or_bias(backend, has_weight, has_bias):
    input, weight, bias = operands(backend, (7, 760), float16)
    check_norm(backend, input, weight if has_weight else None, bias if has_bias else None)


def test_frozen_weight(backend):
    input, weight, bias = operands(backend, (7, 760), float16)
    layer_norm(input, 760, weight, bias.requires_grad_()).sum().backward()
    assert weight.grad is None
    assert torch.equal(bias.grad, torch.full_like(bias, 7))
    backend.assert_ran("normalization/weight_grad")


def test_several_normalised_dimensions(backend):
    weight, bias = backend.randn(2, 5, 8)
    check_norm(backend, backend.randn(3, 5, 8), weight, bias, dims=2)
    check_norm(backend, backend.randn(5, 8), weight, bias, dims=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["input", "weight", "bias", "residual", "grad"])
def test_any_layout(backend, layout, which):
    tensors = dict(
        zip(["input", "weight", "bias"], operands(backend, (2, 3, 40), float16), strict=True)
    )
    tensors["residual"], tensors["grad"] = backend.randn(2, 2, 3, 40, dtype=float16)
    tensors[which] = LAYOUTS[layout](tensors[which])
    check_norm(backend, **tensors)


def test_expanded_gradient_of_a_sum(backend):
    input, weight, bias = operands(backend, (7, 760), float16)
    check_norm(backend, input, weight, bias, grad=input.new_ones(()).expand(7, 760))


@pytest.mark.parametrize("shape", [(3, 0, 760), (3, 0)])
def test_empty_input_gives_zero_weight_gradients(backend, shape):
    input, weight, bias = leaves(*operands(backend, shape, float16))
    output = layer_norm(input, shape[-1], weight, bias)
    output.sum().backward()
    assert (output.shape, output.dtype, input.grad.shape) == (shape, float16, shape)
    assert torch.equal(weight.grad, torch.zeros_like(weight))
    assert torch.equal(bias.grad, torch.zeros_like(bias))


def test_rows_far_from_zero(backend):
    input = backend.randn(16, 760) + 2000
    output = layer_norm(input, 760).double()
    assert (output - F.layer_norm(input.double(), (760,))).abs().max() < 1e-3
    assert (output.var(1, correction=0) - 1).abs().max() < 1e-3
    backend.assert_ran("normalization/forward")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("value", "width", "eps"), [(14, 2, 1e-6), (0.1, 760, 1e-12), (0, 760, 1e-12)]
)
def test_constant_rows_give_zeros(backend, dtype, value, width, eps):
    input = torch.full((2, width), value, dtype=dtype, device=backend.device)
    assert torch.equal(layer_norm(input, width, eps=eps), torch.zeros_like(input))
    backend.assert_ran("normalization/forward")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["affine", "no weight", "residual", "torch.func"])
def test_a_constant_row_far_from_zero_gives_the_bias(backend, dtype, form):
    input = backend.randn(3, 760, dtype=dtype)
    input[1] = 1e4
    weight, bias = backend.randn(760, dtype=dtype), torch.full_like(input[0], 0.1)
    output = {
        "affine": lambda: layer_norm(input, 760, weight, bias),
        "no weight": lambda: layer_norm(input, 760, None, bias),
        "residual": lambda: dropout_add_layer_norm(input, input, 760, weight, bias),
        "torch.func": lambda: torch.vmap(lambda row: layer_norm(row, 760, weight, bias))(input),
    }[form]()
    assert torch.equal(output[1], bias)


def test_gradients_of_a_constant_row_far_from_zero(backend):
    def gradients(value):
        tensors = leaves(torch.full_like(grad, value), weight, bias)
        layer_norm(tensors[0], 760, *tensors[1:]).backward(grad)
        return [tensor.grad for tensor in tensors]

    grad, weight, bias = operands(backend, (2, 760), float16)
    for far, centred in zip(gradients(1e4), gradients(0), strict=True):
        assert_close(far, centred.double(), roundings=2)
    backend.assert_ran("normalization/backward")


def test_bias_gradient_is_summed_in_fp32(backend):
    input, weight, bias = leaves(*operands(backend, (4096, 8), bfloat16))
    layer_norm(input, 8, weight, bias).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 4096))
    backend.assert_ran("normalization/weight_grad")


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_overflow_shows_in_its_own_row(backend, poison):
    input, weight, bias = operands(backend, (7, 760), float16)
    input[6, 100] = poison
    output = layer_norm(input, 760, weight, bias)
    assert output[6].isnan().all()
    assert output[:6].isfinite().all()
    backend.assert_ran("normalization/forward")


def test_default_rms_eps_is_fp32_epsilon(backend):
    input = backend.randn(4, 760, dtype=float16) * 1e-3
    assert_close(rms_norm(input, 760), F.rms_norm(input.double(), (760,), eps=2.0**-23))
    backend.assert_ran("normalization/forward")


def test_gradients_repeat_bit_for_bit(backend):
    tensors = leaves(*operands(backend, (300, 760), float32))
    grad = backend.randn(300, 760)
    first, second = (
        torch.autograd.grad(layer_norm(tensors[0], 760, *tensors[1:]), tensors, grad) for _ in "12"
    )
    assert all(map(torch.equal, first, second))
    backend.assert_ran("normalization/weight_grad")


def test_the_output_may_be_changed_in_place(backend):
    input, weight, bias = leaves(*operands(backend, (2, 7, 760), float16))
    output = layer_norm(input, 760, weight, bias).relu_()
    output.sum().backward()
    assert torch.equal(bias.grad, (output > 0).sum((0, 1)).half())


def test_a_weight_changed_before_backward_is_an_error(backend):
    input, weight, bias = leaves(*operands(backend, (7, 760), float16))
    output = layer_norm(input, 760, weight, bias)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"input": [1.0]}, TypeError, "input"),
        ({"input": torch.ones(2, 8, dtype=torch.int64)}, TypeError, "input"),
        ({"input": torch.ones(2, 8).to_sparse()}, TypeError, "input"),
        ({"residual": torch.ones(1, 8)}, ValueError, "residual"),
        ({"residual": None}, TypeError, "residual"),
        ({"normalized_shape": 4}, ValueError, "normalized_shape"),
        ({"normalized_shape": ()}, ValueError, "normalized_shape"),
        ({"normalized_shape": (1, 2, 8)}, ValueError, "normalized_shape"),
        ({"normalized_shape": 8.0}, TypeError, "normalized_shape"),
        ({"weight": torch.ones(7)}, ValueError, "weight"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.ones(8, dtype=torch.int32)}, TypeError, "bias"),
        ({"eps": -1.0}, ValueError, "eps"),
        ({"eps": None}, TypeError, "eps"),
        ({"p": 1.5}, ValueError, "p must"),
        ({"p": float("nan")}, ValueError, "p must"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    good = {"input": torch.ones(2, 8), "residual": torch.ones(2, 8), "normalized_shape": 8}
    with pytest.raises(error, match=named):
        dropout_add_layer_norm(**good | change)


@pytest.mark.slow
def test_over_two_billion_elements(backend):
    width = 4096
    input = torch.ones(2**31 // width + 2, width, dtype=float16, device=backend.device)
    input[-1] = backend.randn(width)
    whole, last = leaves(input, input[-1:].clone())
    outputs = [layer_norm(x, width) for x in (whole, last)]
    assert torch.equal(outputs[0][-1:], outputs[1])
    for output, x in zip(outputs, (whole, last), strict=True):
        output.backward(x.detach())
    assert torch.equal(whole.grad[-1:], last.grad)
    backend.assert_ran("normalization/forward", "normalization/backward")
