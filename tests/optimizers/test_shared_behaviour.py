"""What FusedSGD and FusedLAMB must do as FusedAdam does."""

import functools
import math
import pickle

import pytest
import torch
from torch import float16, float32, nn

from halfstep.optimizers import FusedLAMB, FusedSGD
from tests.amp.models import LEVELS, Run
from tests.optimizers.reference import assert_identical, make_params, snapshot, through_a_file, wide
from tests.support.compare import assert_close
from tests.support.layouts import LAYOUTS

KINDS = {
    "sgd": functools.partial(FusedSGD, lr=0.1, weight_decay=0.1),
    "momentum_sgd": functools.partial(FusedSGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "lamb": functools.partial(FusedLAMB, lr=0.1),
}


@pytest.fixture(params=KINDS)
def kind(request, backend):
    yield KINDS[request.param]
    if +backend.launches:
        backend.assert_ran(f"optimizers/{request.param}")


def exact(optimizer, param):
    return optimizer.state[param].get("master", param)


@pytest.mark.parametrize("dtype", [float16, float32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, kind, dtype, layout):
    values, grad = backend.randn(2, 7, 9, 12, dtype=dtype)
    param, twin = nn.Parameter(LAYOUTS[layout](values)), nn.Parameter(wide(values))
    param.grad, twin.grad = LAYOUTS[layout](grad), wide(grad)
    memory = param.detach().new_empty(0).set_(param.untyped_storage())
    filler, optimizer = memory.isnan(), kind([param])
    optimizer.step()
    kind([twin]).step()
    assert_close(exact(optimizer, param), twin.detach())
    assert torch.equal(memory.isnan(), filler) and torch.equal(wide(param.grad), twin.grad)


def test_edits_masks_and_a_tied_weight(backend, kind):
    (param,) = make_params(backend, [(40,)], float16)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = kind([param, param])
    param.data[::3], param.data[1] = 7.0, -math.inf
    twin = nn.Parameter(wide(param))
    twin.grad = wide(param.grad)
    optimizer.step()
    kind([twin]).step()
    assert_close(exact(optimizer, param), twin.detach())
    assert param[1] == -math.inf


def test_step_between_forward_and_backward_is_noticed(backend, kind):
    (param,) = make_params(backend, [(40,)], float16)
    loss = param.square().sum()
    kind([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_sparse_gradient_is_refused_before_anything_changes(backend, kind):
    good, bad = make_params(backend, [(4, 3)] * 2, float16)
    optimizer, bad.grad = kind([{"params": [good]}, {"params": [bad]}]), bad.grad.to_sparse()
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match="sparse gradient"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_state_comes_back_in_fp32_through_a_file_or_a_pickle(backend, kind):
    (param,) = make_params(backend, [(40,)], float16)
    optimizer = kind([param])
    optimizer.step()
    resumed = kind([nn.Parameter(param.detach().clone())])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    copies = [resumed, pickle.loads(pickle.dumps(optimizer))]
    for each in (*copies, optimizer):
        each.param_groups[0]["params"][0].grad = param.grad
        each.step()
    assert_identical(list(map(snapshot, copies)), [snapshot(optimizer)] * 2)


@pytest.mark.parametrize("level", LEVELS)
def test_under_amp_a_skip_changes_nothing_and_resuming_is_exact(backend, kind, level):
    run = Run(backend.device, level, kind, max_grad_norm=0.5).train([0])
    before, saved = run.state(), run.train([1], overflow_at=1).state()
    assert_identical(saved["model"], before["model"])
    assert_identical(saved["mp"]["optimizer"], before["mp"]["optimizer"])
    resumed = Run(backend.device, level, kind, seed=1, max_grad_norm=0.5).load(saved)
    assert_identical(resumed.train([2, 3]).state(), run.train([2, 3]).state())
    assert not torch.equal(run.model.last.weight, saved["model"]["last.weight"])


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("ours_saves", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_amp_checkpoint_passes_between_the_sgds(backend, momentum, ours_saves, level):
    kinds = [functools.partial(each, momentum=momentum) for each in (torch.optim.SGD, FusedSGD)]
    run = Run(backend.device, level, kinds[ours_saves]).train([0, 1])
    resumed = Run(backend.device, level, kinds[not ours_saves], seed=1).load(run.state())
    actual, expected = (each.train([2]).mp.fp32_state_dict() for each in (resumed, run))
    for key, value in expected.items():
        assert_close(actual[key], wide(value))
