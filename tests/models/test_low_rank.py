"""An adapter's three products, on each backend."""

import pytest
import torch

from tests.models.low_rank_cases import CASES, check_low_rank


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_each_product(backend, dtype, case):
    check_low_rank(backend, dtype, *case)
