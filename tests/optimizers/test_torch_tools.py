"""FusedAdam under torch's GradScaler, LR schedulers and compiler."""

import fractions

import pytest
import torch
from torch import float32, nn
from torch.optim import lr_scheduler

from halfstep.optimizers import FusedAdam
from tests.optimizers.reference import (
    assert_identical,
    check_step,
    give_gradients,
    make_params,
    snapshot,
    under_way,
    wide,
)
from tests.support.compare import assert_close


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_and_skips(backend, unscale_first):
    params = make_params(backend, [(5, 7), (3,)], float32)
    optimizer = under_way(params)
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=512.0)

    def backward(poison):
        optimizer.zero_grad()
        scaler.scale(params[0].square().sum() + (params[1] * poison).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)

    backward(1.0)
    check_step(optimizer, lambda: scaler.step(optimizer), divisor=1 if unscale_first else 512)
    scaler.update()
    before = snapshot(optimizer)
    backward(torch.inf)
    scaler.step(optimizer)
    scaler.update()
    assert_identical(snapshot(optimizer), before)
    assert scaler.get_scale() == 256
    backend.assert_ran("optimizers/adam")

    give_gradients(backend, params)
    check_step(optimizer)  # nothing is left of the scaler's flag


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=10),  # moves beta1
    ],
)
def test_schedulers(backend, schedule, tensor_lr):
    (param,) = make_params(backend, [(37,)], float32)
    twin = nn.Parameter(wide(param))
    lr = torch.tensor(0.1, device=backend.device) if tensor_lr else 0.1
    optimizers = FusedAdam([param], lr, weight_decay=0.01), torch.optim.AdamW([twin], 0.1)
    schedulers = list(map(schedule, optimizers))
    for _ in range(6):
        give_gradients(backend, [param])
        twin.grad = wide(param.grad)
        for stepped in (*optimizers, *schedulers):
            stepped.step()
    assert_close(param, twin.detach(), roundings=6)


def test_step_inside_a_compiled_function(backend):
    optimizer = under_way(make_params(backend, [(37,)], torch.float16))
    check_step(optimizer, torch.compile(lambda: optimizer.step(), backend="eager"))
    backend.assert_ran("optimizers/adam")


def test_a_schedule_that_ends_below_zero_still_steps_and_loads(backend):
    params = make_params(backend, [(37,)], float32)
    optimizer = FusedAdam(params, fractions.Fraction(1, 10))  # a real number, as numpy's are
    give_gradients(backend, params)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = -1e-3
    optimizer.load_state_dict(optimizer.state_dict())
    check_step(optimizer)
    backend.assert_ran("optimizers/adam")
