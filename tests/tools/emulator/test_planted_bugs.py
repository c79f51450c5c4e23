"""Each kind of bug, in the smallest kernel that has it, under several schedules."""

import pytest
import torch

from tests.support.kernels import ADD, inline_kernel
from tools.emulator import KernelFaultError, emulate

FIELDS = ("const float* input", "float* output")
TILE = "__shared__ float tile[kThreads];"

BUGS = {
    "missing barrier": (
        f"{TILE} tile[threadIdx.x] = 1; params.output[thread] = tile[threadIdx.x ^ 32];",
        r"racing .* of shared memory .* by thread \d+ since the last barrier",
    ),
    "missing barrier within a warp": (
        f"{TILE} tile[threadIdx.x] = 1; params.output[thread] = tile[threadIdx.x ^ 1];",
        "racing .* of shared memory",
    ),
    "missing barrier before reuse": (
        f"""{TILE} tile[threadIdx.x] = 1; __syncthreads();
        params.output[thread] = tile[0]; tile[threadIdx.x] = 2;""",
        "racing .* of shared memory",
    ),
    "threads write one element": (
        "params.output[thread / 2] = 1;",
        r"racing write .* of params\.output .* written by thread",
    ),
    "blocks write one element": (
        "params.output[threadIdx.x] = 1;",
        "racing write .* written by another block",
    ),
    "block reads another's result": (
        "const float x = params.output[thread ^ 64]; __syncthreads(); params.output[thread] = x;",
        "racing .* by another block",
    ),
    "wide store over a narrow one": (
        """const float zeros[4] = {};
        if (thread == 0) store(params.output, zeros);
        if (thread == 1) params.output[3] = 1;""",
        "racing write",
    ),
    "write to memory read as constant": (
        """if (thread == 0) params.output[1] = load<4>((const float*)params.output)[0];""",
        "conflicting write .* constant load",
    ),
    "constant load of written memory": (
        """if (thread > 0) return;
        params.output[0] = 1; params.output[9] = load<4>((const float*)params.output)[0];""",
        "conflicting read .* constant load",
    ),
    "read past the end": (
        "params.output[thread] = params.input[thread + 1];",
        r"out-of-bounds read of 4 bytes at byte 512 of params\.input \(512 bytes\), "
        r"in thread 63 of block 1\n  at common/inline\.cu:6",
    ),
    "read before the start": (
        "params.output[thread] = params.input[thread - 1];",
        r"out-of-bounds read of 4 bytes at byte -4 of params\.input",
    ),
    "write past the end": (
        "params.output[thread + 1] = 1;",
        r"out-of-bounds write of 4 bytes at byte 512 of params\.output",
    ),
    "index past a shared array": (
        f"{TILE} __shared__ float next[kThreads]; tile[threadIdx.x + 1] = next[0];",
        "out-of-bounds array index 64",
    ),
    "index past a register array": (
        "float own[4] = {}; params.output[thread] = own[thread % 5];",
        "out-of-bounds array index 4",
    ),
    "misaligned wide load": (
        "params.output[thread] = load<4>(params.input + 2)[0];",
        r"misaligned read of 16 bytes at byte 8 of params\.input.*\n  at common/vector\.cuh",
    ),
    "misaligned wide store": (
        "const float zeros[4] = {}; if (thread == 0) store(params.output + 1, zeros);",
        "misaligned write of 16 bytes",
    ),
    "misaligned float": (
        "params.output[thread] = *(const float*)((const char*)params.input + 2);",
        "misaligned read of 4 bytes",
    ),
    "global load of shared memory": (
        f"{TILE} params.output[thread] = load<4>(tile)[0];",
        "for global memory, to shared memory",
    ),
    "barrier after an early return": (
        "if (threadIdx.x >= 32) return; __syncthreads();",
        r"divergence(?=.*has exited)(?=.*waits at the barrier at \S*inline\.cu:6)",
    ),
    "two different barriers": (
        "if (threadIdx.x < 32) __syncthreads();\nelse __syncthreads();",
        r"divergence(?=.*inline\.cu:6)(?=.*inline\.cu:7)",
    ),
    "shuffle with exited lanes": (
        "if (threadIdx.x % 32 > 20) return; params.output[thread] = reduce<32>(1.0f, Add{});",
        r"divergence(?=.*has exited)(?=.*waits at the shuffle at \S*reduce\.cuh)",
    ),
}


def view_with_room_around(size=128):
    """Overruns stay inside the storage, where only a check of the view's extent finds them."""
    return torch.ones(size + 32)[16:-16]


@pytest.mark.parametrize("bug", BUGS)
def test_bug_is_caught(bug):
    body, report = BUGS[bug]
    variant = inline_kernel(body, *FIELDS)
    for seed in range(10):
        with emulate(seed=seed) as gpu, pytest.raises(KernelFaultError, match=report):
            gpu.launch(variant, 2, (view_with_room_around(), view_with_room_around()))


def test_race_between_overlapping_tensors_is_caught():
    storage = torch.zeros(65)
    with emulate() as gpu, pytest.raises(KernelFaultError, match="racing"):
        gpu.launch(ADD, 1, (storage[1:], storage[:-1]), (1.0,))


def test_report_names_the_entry_of_a_pointer_table():
    variant = inline_kernel("params.outputs[1][thread] = 1;", "float* outputs[2]")
    with emulate() as gpu, pytest.raises(KernelFaultError, match=r"params\.outputs\[1\]"):
        gpu.launch(variant, 1, (None, view_with_room_around(63)))


def test_shuffle_in_a_partial_warp_is_caught():
    variant = inline_kernel("params.output[thread] = reduce<32>(1.0f, Add{});", *FIELDS, threads=48)
    with emulate() as gpu, pytest.raises(KernelFaultError, match="warp of 16 threads"):
        gpu.launch(variant, 1, (None, torch.zeros(48)))


@pytest.mark.parametrize(("check", "report"), [(True, "null pointer"), (False, "Segmentation")])
def test_null_pointer_is_an_exception_and_later_launches_work(check, report):
    output = torch.zeros(64)
    with emulate(check=check) as gpu:
        for _ in range(2):
            with pytest.raises(KernelFaultError, match=report):
                gpu.launch(ADD, 1, (None, output), (1.0,))
        gpu.launch(ADD, 1, (torch.ones(64), output), (1.0,))
    assert output.eq(2).all()


def test_stack_overflow_is_an_exception():
    body = "volatile float own[55000]; own[thread] = 1; params.output[thread] = own[thread];"
    with emulate() as gpu, pytest.raises(KernelFaultError, match="Segmentation"):
        gpu.launch(inline_kernel(body, *FIELDS), 1, (None, torch.zeros(64)))


def test_shared_memory_that_this_block_has_not_written_is_nan():
    body = f"{TILE} params.output[thread] = tile[threadIdx.x]; tile[threadIdx.x] = 1;"
    output = torch.zeros(256)
    with emulate() as gpu:
        gpu.launch(inline_kernel(body, *FIELDS), 4, (None, output))
    assert output.isnan().all()
