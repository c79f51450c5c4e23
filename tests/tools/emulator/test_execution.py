"""Correct kernels give correct results, and no false alarms."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import halfstep
from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda._kernel import SOURCE_ROOT
from tests.support.kernels import ADD, inline_kernel
from tools import emulator
from tools.emulator import EmulatedGpu, emulate


@pytest.mark.parametrize("portable_fibers", [False, True])
@pytest.mark.parametrize(("threads", "group"), [(32, 4), (128, 64), (1024, 1024)])
def test_repeated_reductions(threads, group, portable_fibers):
    body = """const float sum = reduce<kGroup>(params.input[thread], Add{});
    params.output[thread] = sum + reduce<kGroup>(2 * params.input[thread], Add{});"""
    fields = ("const float* input", "float* output")
    variant = inline_kernel(body, *fields, threads=threads, kGroup=group)
    input = torch.randint(100, (6 * threads // group, group)).float()
    output = torch.empty_like(input)
    EmulatedGpu(portable_fibers=portable_fibers).launch(variant, 6, (input, output))
    assert torch.equal(output, 3 * input.sum(1, keepdim=True).expand_as(input))


def test_indices_votes_and_broadcasts():
    body = """int* own = params.output + 5 * thread;
    own[0] = gridDim.x;
    own[1] = blockDim.x;
    own[2] = __syncthreads_count(threadIdx.x < blockIdx.x);
    own[3] = __syncthreads_or(thread == 70);
    own[4] = __shfl_sync(0xffffffffu, thread, 5);"""
    output = torch.empty(3 * 64, 5, dtype=torch.int32)
    with emulate() as gpu:
        gpu.launch(inline_kernel(body, "int* output"), 3, (output,))
    assert output.tolist() == [[3, 64, t // 64, t // 64 == 1, t // 32 * 32 + 5] for t in range(192)]


def test_a_barrier_orders_global_memory_within_a_block():
    body = """params.data[thread] = thread; __syncthreads();
    const short other = params.data[thread ^ 33]; __syncthreads();
    params.data[thread] = other;"""
    data = torch.empty(128, dtype=torch.int16)
    with emulate() as gpu:
        gpu.launch(inline_kernel(body, "short* data"), 2, (data,))
    assert data.tolist() == [index ^ 33 for index in range(128)]


def test_the_seed_decides_the_order_of_blocks_warps_and_lanes():
    variant = inline_kernel("params.log[++params.log[0]] = thread;", "int* log")

    def order(seed):
        log = torch.zeros(1 + 12 * 64, dtype=torch.int32)
        with emulate(check=False, seed=seed) as gpu:
            gpu.launch(variant, 12, (log,))
        return log[1:].tolist()

    assert order(0) == order(0)
    assert all(sorted(order(seed)) == list(range(12 * 64)) for seed in range(20))
    firsts = [order(seed)[0] for seed in range(20)]
    for part in (lambda t: t // 64, lambda t: t // 32 % 2, lambda t: t % 32):
        assert len(set(map(part, firsts))) > 1


def test_threads_may_launch_at_once():
    def add(amount):
        output = torch.empty(6400)
        gpu.launch(ADD, 100, (torch.ones(6400), output), (amount,))
        return output.unique().tolist()

    with emulate() as gpu, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add, range(40))) == [[1 + amount] for amount in range(40)]


def test_emulation_ends_with_its_block_but_keeps_its_gpu():
    with emulate() as first:
        assert halfstep.backend_for(torch.ones(1)) == "cuda"
    assert halfstep.backend_for(torch.ones(1)) == "torch"
    with emulate(seed=1) as second:
        assert second is first


def test_a_compile_error_has_its_line():
    with emulate() as gpu, pytest.raises(KernelsUnavailableError, match=r"inline\.cu:6.*missing"):
        gpu.load(inline_kernel("missing();", "float* output"))


def test_the_portability_header_has_every_shipped_function():
    def functions(folder):
        text = (folder / "common/portability.cuh").read_text()
        return set(re.findall(r"^(?:__forceinline__|inline) (\w+ \w+)\(", text, re.MULTILINE))

    shipped = functions(SOURCE_ROOT)
    assert shipped
    assert shipped <= functions(Path(emulator.__file__).parent / "device")
