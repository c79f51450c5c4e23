"""Parameters on one storage get one update after another, as from torch's Adam in fp32."""

import pytest
import torch
from torch import nn

from halfstep.optimizers import FusedAdam
from tests.support.compare import DTYPES, assert_close

VIEWS = {
    "the same elements": lambda base: (base, base, base),
    "overlapping": lambda base: (base[:25], base[15:]),
    "transposed": lambda base: (base.view(5, 8), base.view(5, 8).t()),
    "strided and overlapping": lambda base: (base[::2], base[::4]),
    "interleaved": lambda base: (base[::2], base[1::2]),
}


def train(base, views, kind, lr, steps, apart=False):
    params = [nn.Parameter(view) for view in VIEWS[views](base)]
    optimizer = kind([{"params": [param]} for param in params] if apart else params, lr=lr)
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    return base


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.parametrize("apart", [False, True], ids=["one group", "a group each"])
def test_each_parameter_s_update_is_applied(backend, dtype, views, apart):
    base = torch.ones(40, dtype=dtype, device=backend.device)
    expected = train(torch.ones(40, dtype=torch.float64), views, torch.optim.Adam, 0.125, 2)
    assert_close(train(base, views, FusedAdam, 0.125, 2, apart), expected, terms=1.0)
    backend.assert_ran("optimizers/adam")


def test_small_updates_to_the_same_elements_add_up(backend):
    base = torch.ones(40, dtype=torch.bfloat16, device=backend.device)
    train(base, "the same elements", FusedAdam, 1e-4, 100)
    assert_close(base, torch.full((40,), 0.97, dtype=torch.float64))
