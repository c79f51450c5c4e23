"""The CUDA backward leaves an H100 room for enough warps, by its machine code."""

import pytest
import torch

from halfstep.normalization import dropout_add_layer_norm
from tools.machine_code import inspect
from tools.planned_variants import record


@pytest.mark.parametrize("width", [768, 4096])
def test_the_heaviest_backward(width):
    input, residual = torch.zeros(2, 2, width, dtype=torch.float16, requires_grad=True)
    weight, bias = torch.zeros(2, width, dtype=torch.float16, requires_grad=True)
    variants = record(
        lambda: dropout_add_layer_norm(input, residual, width, weight, bias, p=0.1).sum().backward()
    )
    *_, variant = (each for each in variants if each.kernel.name == "norm_backward")
    code = inspect(variant, 13, 90)
    assert variant.constants["kWidth"] == width
    assert code.occupancy >= 0.45 and not code.local_bytes
