import copy
import pickle

import pytest
import torch
from torch import bfloat16, float16, float32, nn

import fused_layer_norm_cuda
from apex import normalization
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN
from apex.normalization import fused_layer_norm as functions
from tests.apex import reference
from tests.support.compare import assert_close
from tests.support.layouts import leaves, saved_for_backward

WIDTH = 40


def operands(backend, dtype=float32, weight_dtype=None):
    """Weights stay away from zero, where memory_efficient cannot recover the input."""
    weight, bias = backend.randn(2, WIDTH)
    weight = weight + weight.sign()
    input = backend.randn(3, 5, WIDTH, dtype=dtype) + 0.5
    return input, weight.to(weight_dtype or dtype), bias.to(weight_dtype or dtype)


def check(backend, run, tensors, eps, centered):
    ours, theirs = leaves(*tensors), leaves(*tensors, dtype=torch.float64)
    output = run(*ours)
    expected = reference.layer_norm(*theirs, eps=eps, centered=centered)[0]
    grad = backend.randn(*output.shape, dtype=float16)
    output.backward(grad.to(output.dtype))
    expected.backward(reference.exact(grad))
    assert_close(output, expected)
    for actual, wanted in zip(ours, theirs, strict=True):
        assert_close(actual.grad, wanted.grad)
    backend.assert_ran("normalization/forward", "normalization/backward")
    return output


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("fused_layer_norm", 1),
        ("fused_layer_norm_affine", 3),
        ("mixed_dtype_fused_layer_norm_affine", 3),
        ("fused_rms_norm", 1),
        ("fused_rms_norm_affine", 2),
        ("mixed_dtype_fused_rms_norm_affine", 2),
    ],
)
def test_functions_default_to_an_eps_of_1e_6(backend, name, count, memory_efficient):
    def run(*tensors):
        return getattr(functions, name)(*tensors, (WIDTH,), memory_efficient=memory_efficient)

    input, *rest = operands(backend)[:count]
    check(backend, run, [input / 512, *rest], 1e-6, "layer" in name)


@pytest.mark.parametrize("extra", [(), (False,), (True,)])
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("FusedLayerNormFunction", 1),
        ("FusedLayerNormAffineFunction", 3),
        ("FusedRMSNormFunction", 1),
        ("FusedRMSNormAffineFunction", 2),
    ],
)
def test_autograd_functions(backend, name, count, extra):
    def run(*tensors):
        return getattr(functions, name).apply(*tensors, (WIDTH,), 0.1, *extra)

    check(backend, run, operands(backend)[:count], 0.1, "Layer" in name)


@pytest.mark.parametrize(
    ("name", "dtype", "weight_dtype", "output_dtype"),
    [
        ("FusedLayerNorm", float16, float16, float16),
        ("FusedLayerNorm", float16, float32, float16),
        ("MixedFusedLayerNorm", float16, float32, float32),
        ("MixedFusedLayerNorm", float32, float16, float16),
        ("FusedRMSNorm", float16, float32, float16),
        ("FusedRMSNorm", float32, float16, float16),  # T5 in fp16
        ("MixedFusedRMSNorm", bfloat16, float32, float32),
    ],
)
def test_modules_and_their_dtypes(backend, name, dtype, weight_dtype, output_dtype):
    module = getattr(normalization, name)(WIDTH)
    names = [name for name, _ in module.named_parameters()]

    def run(input, *params):
        return torch.func.functional_call(module, dict(zip(names, params, strict=True)), (input,))

    assert names == (["weight", "bias"] if "Layer" in name else ["weight"])
    tensors = operands(backend, dtype, weight_dtype)[: 1 + len(names)]
    assert check(backend, run, tensors, 1e-5, "Layer" in name).dtype == output_dtype


@pytest.mark.parametrize("kind", [normalization.FusedLayerNorm, normalization.FusedRMSNorm])
def test_third_argument_is_elementwise_affine(backend, kind):
    module = kind(WIDTH, 0.1, False)
    assert not module.state_dict()
    check(backend, module, operands(backend)[:1], 0.1, kind is normalization.FusedLayerNorm)


@pytest.mark.parametrize("kind", [normalization.FusedLayerNorm, normalization.FusedRMSNorm])
def test_memory_efficient_saves_the_output_in_place_of_the_input(kind):
    module, input = kind(WIDTH, memory_efficient=True), torch.randn(3, WIDTH, requires_grad=True)
    outputs = []
    saved = {t.data_ptr() for t in saved_for_backward(lambda: outputs.append(module(input)))}
    assert outputs[0].data_ptr() in saved
    assert input.data_ptr() not in saved


def test_memory_efficient_stays_finite_under_a_zero_weight():
    module, input = normalization.FusedLayerNorm(8, memory_efficient=True), torch.randn(3, 8)
    nn.init.zeros_(module.weight)
    module(input.requires_grad_()).sum().backward()
    assert not input.grad.any()
    assert module.weight.grad.isfinite().all()


def test_copies_and_pickles():
    module, input = (
        normalization.FusedLayerNorm([2, 4], memory_efficient=True),
        torch.randn(3, 2, 4),
    )
    nn.init.normal_(module.weight)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.memory_efficient
        assert torch.equal(twin(input), module(input))


def test_mixed_norms_need_a_weight():
    with pytest.raises(ValueError, match="elementwise_affine=False"):
        normalization.MixedFusedLayerNorm(8, elementwise_affine=False)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_extension(backend, affine, memory_efficient):
    input, *params = operands(backend)[: 3 if affine else 1]
    input = input.transpose(0, 1)
    grad = backend.randn(*input.shape)
    suffix = "_affine" if affine else ""
    forward, backward = (
        getattr(fused_layer_norm_cuda, n + suffix) for n in ("forward", "backward")
    )

    output, mean, invvar = forward(input, (WIDTH,), *params, 0.1)
    saved = (None, invvar, output) if memory_efficient else (mean, invvar, input)
    grads = backward(grad, *saved, (WIDTH,), *params, 0.1, *([True] if memory_efficient else []))

    exact = leaves(input, *params, dtype=torch.float64)
    expected = reference.layer_norm(*exact, eps=0.1)
    expected[0].backward(reference.exact(grad))
    actual = [output, mean, invvar, *(grads if affine else [grads])]
    for ours, theirs in zip(actual, [*expected, *(t.grad for t in exact)], strict=True):
        assert_close(ours, theirs)
    backend.assert_ran("normalization/forward", "normalization/backward")


def test_extension_takes_no_rows(backend):
    input, weight, bias = operands(backend)
    empty = input[:, :0]
    output, mean, invvar = fused_layer_norm_cuda.forward_affine(empty, [WIDTH], weight, bias, 0.1)
    grads = fused_layer_norm_cuda.backward_affine(
        output, mean, invvar, empty, [WIDTH], weight, bias, 0.1
    )
    assert output.shape == grads[0].shape == empty.shape
    assert all(torch.equal(grad, torch.zeros_like(weight)) for grad in grads[1:])


@pytest.mark.parametrize(
    ("position", "value", "named"),
    [
        (0, torch.ones(3, 7), "dout"),
        (1, torch.ones(2), "mean"),
        (1, None, "mean"),
        (2, torch.ones(4), "invvar"),
        (4, (7,), "normalized_shape"),
        (5, torch.ones(7), "weight"),
        (6, torch.ones(8, dtype=torch.int64), "bias"),
    ],
)
def test_extension_names_a_bad_argument(position, value, named):
    rows, stats, vector = torch.ones(3, 8), torch.ones(3), torch.ones(8)
    arguments = [rows, stats, stats, rows, (8,), vector, vector, 0.1]
    arguments[position] = value
    with pytest.raises((TypeError, ValueError), match=named):
        fused_layer_norm_cuda.backward_affine(*arguments)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("count", [1, 2])
def test_the_extension_s_rms_functions(backend, count, memory_efficient):
    input, *weight = operands(backend)[:count]
    suffix, grad = "_affine" * len(weight), backend.randn(*input.shape)
    forward, backward = (
        getattr(fused_layer_norm_cuda, f"rms_{way}{suffix}") for way in ("forward", "backward")
    )
    output, invvar = forward(input, (WIDTH,), *weight, 1e-5)
    saved = output if memory_efficient else input
    grads = backward(grad, invvar, saved, (WIDTH,), *weight, 1e-5, memory_efficient)
    theirs = leaves(input, *weight, dtype=torch.float64)
    expected, _, expected_invvar = reference.layer_norm(*theirs, centered=False)
    expected.backward(reference.exact(grad).to(expected.device))
    assert_close(output, expected)
    assert_close(invvar, expected_invvar)
    for actual, wanted in zip(grads if weight else [grads], theirs, strict=True):
        assert_close(actual, wanted.grad)
    backend.assert_ran("normalization/forward", "normalization/backward")


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(float32, float16), (float16, float32)])
@pytest.mark.parametrize("centered", [False, True])
def test_mixed_functions_return_the_weight_s_dtype(backend, centered, dtype, weight_dtype):
    input, *weights = tensors = operands(backend, dtype, weight_dtype)[: 2 + centered]
    function = getattr(
        functions, f"Fused{'Layer' if centered else 'RMS'}NormAffineMixedDtypesFunction"
    )
    output = check(backend, lambda *t: function.apply(*t, (WIDTH,), 1e-5), tensors, 1e-5, centered)
    raw = getattr(fused_layer_norm_cuda, "rms_" * (not centered) + "forward_affine_mixed_dtypes")
    assert output.dtype == weight_dtype
    assert torch.equal(raw(input, (WIDTH,), *weights, 1e-5)[0], output)


def test_manual_rms_norm(backend):
    def run(input, weight):
        return functions.manual_rms_norm(input, (WIDTH,), weight, 1e-5)

    assert (
        check(backend, run, operands(backend, float32, float16)[:2], 1e-5, False).dtype == float16
    )


@pytest.mark.parametrize("extra", [(), (True,)])
def test_fast_layer_norm(backend, extra):
    check(
        backend, lambda *t: FastLayerNormFN.apply(*t, 1e-3, *extra), operands(backend), 1e-3, True
    )
    norm, input = (
        FastLayerNorm(WIDTH, 1e-3, *extra).to(backend.device),
        operands(backend, float16)[0],
    )
    expected = reference.layer_norm(reference.exact(input), eps=norm.epsilon)[0]
    for dtype in (float32, float16):
        with torch.autocast(backend.device.type, float16, enabled=dtype == float16):
            output = norm(input)
        assert output.dtype == dtype
        assert_close(output, expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
@pytest.mark.parametrize("name", ["FusedLayerNorm", "FusedRMSNorm"])
def test_a_norm_that_replaces_torchs_can_be_scripted_and_traced(name, convert):
    norm, input = (
        getattr(normalization, name)(WIDTH, device="cpu", dtype=float32),
        torch.randn(3, WIDTH),
    )
    weight = reference.exact(nn.init.normal_(norm.weight))
    expected = reference.layer_norm(input.double(), weight, centered="Layer" in name)[0]
    assert_close(convert(nn.Sequential(norm))(input), expected)
