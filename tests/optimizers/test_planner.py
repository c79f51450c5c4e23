"""A Planner repeats its last plan only for operands that are laid out as they were."""

import pytest
import torch

from halfstep.optimizers.adam import Adam
from halfstep.optimizers.formula import Columns, Settings
from halfstep.optimizers.planner import Planner
from tests.support.compare import assert_close

OPTIONS = Adam(0.9, 0.99, 0.0, 0.0), Settings(0.25, 4.0, step=1)


def operands(backend):
    def filled(value, dtype=torch.float32):
        return [torch.full(s, value, dtype=dtype, device=backend.device) for s in ((3, 3), (5,))]

    half = torch.float16
    return Columns(filled(1.0), filled(-2.0, half), [filled(0.0), filled(0.0)], filled(1, half), ())


def test_a_repeated_plan_updates_the_new_tensors(backend):
    planner, first, second = Planner(), operands(backend), operands(backend)
    assert planner.repeat(first, *OPTIONS) is None
    planner.plan(first, *OPTIONS).run()
    moved = first._replace(grads=second.grads, weights=second.weights, states=second.states)
    first.copies[0].zero_()
    planner.repeat(moved, *OPTIONS).run()
    for tensor in (*first.weights, *second.weights, *first.copies):
        assert_close(tensor, torch.full(tensor.shape, 1.25, dtype=torch.float64))
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("change", [torch.t, torch.Tensor.float, lambda grad: None])
def test_another_layout_is_not_repeated(backend, change):
    planner, given = Planner(), operands(backend)
    planner.plan(given, *OPTIONS)
    given.grads[0] = change(given.grads[0])
    assert planner.repeat(given, *OPTIONS) is None
