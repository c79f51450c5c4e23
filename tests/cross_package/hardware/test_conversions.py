"""The inline PTX, against torch's conversions on the CPU."""

import copy

import pytest
import torch

from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda._gpu import gpu_of
from tests.support.kernels import inline_kernel

THREADS = 256
CONVERT = """const auto packed = load<kVector>(params.input + thread * kVector);
float values[kVector];
for (int i = 0; i < kVector; ++i) values[i] = kExp2 ? approximate_exp2(packed[i]) : packed[i];
store(params.output + thread * kVector, values);"""

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
each_access_width = pytest.mark.parametrize("vector", [1, 4, 8])


@pytest.fixture(params=["machine code", "PTX for sm_75"])
def convert(request, backend):
    """GPUs before sm_80 round with other instructions, which newer ones can run from PTX."""
    gpu = gpu_of(backend.randn(1))
    if request.param != "machine code":
        gpu = copy.copy(gpu)
        gpu.target, gpu._loaded = f"compute_{min(gpu.capability, 75)}", {}

    def run(values, dtype, vector=1, exp2=False):
        constants = {"Input": values.dtype, "Output": dtype, "kVector": vector, "kExp2": exp2}
        fields = ("const Input* input", "Output* output")
        variant = inline_kernel(CONVERT, *fields, threads=THREADS, **constants)
        try:
            gpu.load(variant)
        except KernelsUnavailableError as error:
            if "UNSUPPORTED_PTX_VERSION" in str(error):
                pytest.skip("the driver is too old for this NVRTC's PTX")
            raise
        padding = values.new_zeros(-len(values) % (THREADS * vector))
        input = torch.cat([values, padding]).to(backend.device)
        output = torch.empty_like(input, dtype=dtype)
        gpu.launch(variant, len(input) // (THREADS * vector), (input, output))
        return output[: len(values)].cpu()

    return run


def every_pattern(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def assert_same_bits(actual, expected):
    """Any NaN may stand for any other."""
    assert torch.equal(actual.isnan(), expected.isnan())
    integer = {2: torch.int16, 4: torch.int32}[expected.itemsize]
    wrong = (actual.view(integer) != expected.view(integer)) & ~expected.isnan()
    assert not wrong.any(), f"{actual[wrong]} should be {expected[wrong]}"


@each_dtype
@each_access_width
def test_every_pattern_widens(convert, dtype, vector):
    patterns = every_pattern(dtype)
    assert_same_bits(convert(patterns, torch.float32, vector), patterns.float())


@each_dtype
@each_access_width
def test_every_value_and_tie_and_their_neighbours_round(convert, dtype, vector):
    patterns = every_pattern(dtype)
    sizes = patterns[patterns.isfinite() & ~patterns.signbit()].double()
    past_the_largest = 2 * sizes[-1:] - sizes[-2:-1]
    ties = ((sizes + torch.cat([sizes[1:], past_the_largest])) / 2).float()
    exact = torch.cat([patterns.float(), ties, -ties]).view(torch.int32)
    random = torch.randint(-(2**31), 2**31, (2**16,)).to(torch.int32)
    values = torch.cat([exact - 1, exact, exact + 1, random]).view(torch.float32)
    assert_same_bits(convert(values, dtype, vector), values.to(dtype))


def test_approximate_exp2(convert):
    exponents = torch.cat([torch.linspace(-125, 127, 2**16), torch.linspace(-1, 1, 2**16)])
    actual = convert(exponents, torch.float32, exp2=True).double()
    # PTX promises 2 ulp from the correctly rounded result, which is half an ulp from the true one.
    bound = 2.5 * torch.finfo(torch.float32).eps
    torch.testing.assert_close(actual, exponents.double().exp2(), rtol=bound, atol=0)

    edges = torch.tensor([-torch.inf, -200, 0, 200, torch.inf, torch.nan])
    expected = torch.tensor([0, 0, 1, torch.inf, torch.inf, torch.nan])
    assert_same_bits(convert(edges, torch.float32, exp2=True), expected)
