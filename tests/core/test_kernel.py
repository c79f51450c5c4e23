"""One declaration gives the same Params in C++ and in Python."""

import pytest
import torch

from halfstep.core.cuda._kernel import Kernel
from tests.support.kernels import inline_kernel
from tools.emulator import emulate


def test_fields_of_every_type_arrive_across_padding():
    scalars = {
        "int a": -3,
        "i64 b": -(2**40),
        "float c": 0.25,
        "double d": 0.1,
        "u32 e": 2**32 - 1,
        "u64 f": 2**63,
    }
    reads = [f"params.{field[-1]}" for field in scalars]
    reads += ["params.g[0]", "params.g[2]", "*params.inputs[1]", "params.inputs[0] == nullptr"]
    body = "".join(f"params.output[{index}] = {read};" for index, read in enumerate(reads))
    fields = ("double* output", "const float* inputs[2]", *scalars, "int g[3]")
    output = torch.empty(len(reads), dtype=torch.float64)
    with emulate() as gpu:
        gpu.launch(
            inline_kernel(body, *fields, threads=1),
            1,
            (output, None, torch.tensor(1.5)),
            (*scalars.values(), 7, 8, 9),
        )
    assert output.tolist() == [*scalars.values(), 7, 9, 1.5, 1]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (("int size", "float* output"), "must come before the scalars"),
        (("output",), "cannot read the field"),
        (("float* outputs[512]", "int size"), "4104 bytes; the limit is 4096"),
    ],
)
def test_bad_declarations_are_refused(fields, problem):
    with pytest.raises(ValueError, match=problem):
        Kernel("common/none.cu", "none", *fields)


def test_equal_constants_give_one_variant():
    kernel = Kernel("common/none.cu", "none", "Input* input")
    variant = kernel.variant(64, Input=torch.bfloat16, kBias=True, kWidth=768)
    assert kernel.variant(64, Input=torch.bfloat16, kBias=True, kWidth=768) is variant
    assert kernel.variant(32, Input=torch.bfloat16, kBias=True, kWidth=768) is not variant
    for line in ("using Input = bfloat16;", "kBias = true;", "kWidth = 768;", "kThreads = 64;"):
        assert line in variant.source()
