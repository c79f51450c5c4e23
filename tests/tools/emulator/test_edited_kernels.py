"""Bugs planted in the shipped sources, and reached through the public ops."""

import pytest
import torch

from halfstep.normalization import layer_norm
from tests.support.kernels import edit
from tools.emulator import EmulatedGpu, KernelFaultError, plug_in

EDITS = {
    "no barrier after the warps' results": (
        ("common/reduce.cuh", "}\n    __syncthreads();\n", "}\n"),
        "racing .* of shared memory",
    ),
    "no barrier before shared memory is reused": (
        ("normalization/columns.cuh", "__syncthreads();  //", "//"),
        "racing .* of shared memory",
    ),
    "no check of the last slot's columns": (
        ("normalization/row.cuh", "|| column < kWidth", "|| column <= kWidth"),
        "out-of-bounds|racing",
    ),
    "no clamp of the last block's rows": (
        ("normalization/forward.cu", "stores ? own_row : params.rows - 1", "own_row"),
        r"out-of-bounds read .* of params\.input",
    ),
    "a wide load one element along": (
        ("common/vector.cuh", "part = from + ", "part = from + 1 + "),
        "misaligned read of 16 bytes|out-of-bounds read",
    ),
}


class EditingGpu(EmulatedGpu):
    def __init__(self, path, old, new):
        super().__init__()
        self.change = (path, old, new)
        self.capturing = True  # puts off the first-use check, so that the test's own call faults

    def launch(self, variant, *arguments):
        super().launch(edit(variant, *self.change), *arguments)


def train_on(gpu):
    # A fault is blamed on the nearest tensor, so spare rows keep the others away from this one.
    input = torch.randn(8, 1048, dtype=torch.float16)[:5].requires_grad_()
    weight, bias = (torch.randn(1048, dtype=torch.float16, requires_grad=True) for _ in range(2))
    with plug_in(lambda: gpu):
        layer_norm(input, (1048,), weight, bias).backward(torch.randn_like(input))
    return input.grad


@pytest.mark.parametrize("bug", EDITS)
def test_edit_is_caught(bug):
    change, report = EDITS[bug]
    with pytest.raises(KernelFaultError, match=report):
        train_on(EditingGpu(*change))


def test_the_same_call_passes_with_a_harmless_edit():
    assert train_on(EditingGpu("common/reduce.cuh", "//", "///")).isfinite().all()
