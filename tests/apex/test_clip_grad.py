import math

import pytest
import torch
from torch import float16, nn

from apex.contrib.clip_grad import clip_grad_norm_
from tests.apex import reference
from tests.apex.models import give_gradients, parameters, without_syncs
from tests.apex.reference import exact
from tests.support.compare import assert_close


@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_it_clips_mixed_dtypes_by_a_norm_beyond_fp16(backend, max_norm):
    params = [*parameters(backend), *parameters(backend, float16)]
    grads = give_gradients(backend, params, 10_000)
    norm, expected = reference.total_norm(grads), reference.clipped(grads, max_norm, 1e-6)
    with without_syncs(backend):
        actual = clip_grad_norm_(iter([*params, params[0], nn.Parameter(torch.ones(1))]), max_norm)
    assert_close(actual, torch.tensor(norm, dtype=torch.float64))
    for param, grad in zip(params, expected, strict=True):
        assert_close(param.grad, grad)
    backend.assert_ran("amp/scaled_norms")


def test_other_norms_and_a_single_tensor(backend):
    param = parameters(backend)[0]
    grad = exact(*give_gradients(backend, [param]))
    assert_close(clip_grad_norm_(param, 0.5, math.inf), grad.abs().max())
    assert_close(param.grad, grad * 0.5 / (grad.abs().max() + 1e-6))
    assert clip_grad_norm_([], 1.0) == 0


def test_a_norm_that_is_not_finite_can_be_an_error():
    param = nn.Parameter(torch.ones(2))
    param.grad = torch.tensor([3, math.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert param.grad[0] == 3
