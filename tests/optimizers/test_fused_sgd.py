"""FusedSGD against torch's SGD in float64."""

import copy
import math

import pytest
import torch
from torch import bfloat16, float16, float32, nn

import apex.optimizers
from halfstep.optimizers import FusedSGD
from tests.optimizers.reference import give_gradients, make_params, through_a_file, wide
from tests.support.compare import DTYPES, assert_close

SHAPES = [(), (3, 0, 5), (3,), (19, 40), (2, 8195)]


def follow(backend, ours, theirs, steps=3):
    params, twins = (each.param_groups[0]["params"] for each in (ours, theirs))
    for _ in range(steps):
        give_gradients(backend, params)
        for param, twin in zip(params, twins, strict=True):
            twin.grad = param.grad.to(twin, copy=True)
        ours.step()
        theirs.step()
    for param, twin in zip(params, twins, strict=True):
        weight = ours.state[param].get("master", param)
        assert_close(weight, wide(twin), terms=4)
        assert torch.equal(param, weight.to(param.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.2, "maximize": True},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2, "maximize": True},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.2, "foreach": True},
    ],
    ids=str,
)
def test_steps_follow_torch(backend, dtype, options):
    params = make_params(backend, SHAPES, dtype)
    ours = FusedSGD(params, 0.1, **options)
    follow(backend, ours, torch.optim.SGD(list(map(wide, params)), 0.1, **options))
    has_momentum = "momentum" in options
    assert ("momentum_buffer" in ours.state[params[0]]) == has_momentum
    backend.assert_ran("optimizers/momentum_sgd" if has_momentum else "optimizers/sgd")


def test_momentum_can_be_turned_on_and_off(backend):
    params = make_params(backend, [(37,)], float16)
    pair = FusedSGD(params, 0.1, dampening=0.5), torch.optim.SGD([wide(params[0])], 0.1, 0, 0.5)
    for momentum in (0.0, 0.9, 0.0, 0.5):
        for optimizer in pair:
            optimizer.param_groups[0]["momentum"] = momentum
        follow(backend, *pair, steps=2)


def test_a_skipped_first_step_leaves_the_next_undampened(backend):
    params = make_params(backend, [(37,)], float32)
    ours = FusedSGD(params, 0.1, 0.9, 0.5)
    theirs = torch.optim.SGD([wide(params[0])], 0.1, 0.9, 0.5)
    ours.found_inf = torch.ones((), device=backend.device)
    ours.step()
    del ours.found_inf
    follow(backend, ours, theirs)


def test_steps_below_bf16s_resolution_add_up(backend):
    param = nn.Parameter(torch.ones(9, dtype=bfloat16, device=backend.device))
    optimizer, param.grad = FusedSGD([param], 1e-3), torch.ones_like(param)
    for _ in range(100):
        optimizer.step()
    assert_close(param, torch.full((9,), 0.9, dtype=torch.float64))


@pytest.mark.parametrize("peer", [torch.optim.SGD, apex.optimizers.FusedSGD])
@pytest.mark.parametrize("ours_saves", [False, True])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_checkpoints_pass_to_and_from_other_sgds(backend, peer, ours_saves, momentum):
    params = make_params(backend, [(37,)], float32)
    saver = (FusedSGD if ours_saves else peer)(params, 0.1, momentum, 0.3)
    saver.step()
    loader = (peer if ours_saves else FusedSGD)(copy.deepcopy(params), 0.5, 0.9 - momentum)
    loader.load_state_dict(through_a_file(saver.state_dict()))
    follow(backend, saver, loader)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"lr": -1.0}, "lr"),
        ({"momentum": math.nan}, "momentum"),
        ({"weight_decay": -1.0}, "weight_decay"),
        ({"nesterov": True}, "nesterov"),
        ({"differentiable": True}, "differentiable"),
    ],
)
def test_bad_options_are_named(options, text):
    with pytest.raises(ValueError, match=text):
        FusedSGD([torch.ones(1)], **options)
