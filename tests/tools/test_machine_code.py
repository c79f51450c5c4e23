"""The inspection sees what it is meant to see."""

import re
from collections import Counter

import pytest

from tests.support.kernels import inline_kernel
from tools.machine_code import TARGETS, inspect, run_tool

FIELDS = ("const half* input", "half* output", "float* sums", "int index")
EVERY_WIDTH = inline_kernel(
    """const auto wide = load<8>(params.input + 8 * thread);
    const auto middle = load<4>(params.input + 4 * thread);
    const float narrow = widen(params.input[thread]) + params.sums[thread];
    const float eight[8] = {wide[0], wide[2], wide[4], wide[6], middle[0], middle[2], narrow};
    const float four[4] = {narrow, wide[1]};
    store(params.output + 8 * thread, eight);
    store(params.output + 16 * thread, eight);
    store(params.output + 4 * thread, four);
    params.output[thread] = round_to<half>(narrow);
    params.sums[thread] = reduce<kThreads>(narrow, Add{});""",
    *FIELDS,
)


@pytest.mark.parametrize(("nvrtc", "architecture"), TARGETS)
def test_accesses_are_counted_by_width(nvrtc, architecture):
    code = inspect(EVERY_WIDTH, nvrtc, architecture)
    once = {(kind, bits): 1 for kind in ("load", "store") for bits in (16, 32, 64, 128)}
    assert code.accesses == once | {("store", 128): 2}
    assert code.shared_bytes > 0
    assert code.local_bytes == 0
    assert code.occupancy == 1


@pytest.mark.parametrize(("nvrtc", "architecture"), [t for t in TARGETS if t[1] > 70])
def test_the_count_agrees_with_nvdisasm(nvrtc, architecture):
    code = inspect(EVERY_WIDTH, nvrtc, architecture)
    listing = run_tool("nvdisasm", "--print-code", cubin=code.cubin)
    assert code.accesses == Counter(
        ("load" if opcode == "LDG" else "store", int(bits or 32))
        for opcode, bits in re.findall(r"\b(LDG|STG)\.E(?:\.[US]?(\d+))?", listing)
    )


def test_spills_are_seen():
    body = """float held[100];
    #pragma unroll
    for (int i = 0; i < 100; ++i) held[i] = params.sums[i * kThreads + thread];
    __syncthreads();
    #pragma unroll
    for (int i = 0; i < 100; ++i) params.sums[i + 100 * thread] = held[i];"""
    roomy, tight = (inspect(inline_kernel(body, *FIELDS, threads=n), 13, 90) for n in (256, 1024))
    assert roomy.local_bytes == 0
    assert roomy.occupancy <= 0.25
    assert tight.local_bytes > 0


def test_a_local_array_is_seen():
    body = """float own[64] = {};
    for (int i = 0; i < params.index; ++i) own[params.input[i].bits] += 1;
    params.sums[thread] = own[thread];"""
    assert inspect(inline_kernel(body, *FIELDS), 13, 90).local_bytes == 256
