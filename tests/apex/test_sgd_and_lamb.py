import copy

import pytest
import torch
from torch import nn

from apex.optimizers import FusedLAMB, FusedSGD
from tests.apex import reference
from tests.apex.models import give_gradients, parameters
from tests.apex.reference import exact
from tests.support.compare import assert_close


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.2},
    ],
    ids=str,
)
@pytest.mark.parametrize("after", [False, True])
def test_sgd_follows_torchs_in_float64(backend, options, after):
    params = parameters(backend)
    twins = [exact(param) for param in params]
    optimizer = FusedSGD(params, 0.1, **options, wd_after_momentum=after)
    torchs = torch.optim.SGD(twins, 0.1, **options | ({"weight_decay": 0} if after else {}))
    for _ in range(3):
        grads = give_gradients(backend, params)
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = exact(grad)
            twin *= 1 - 0.1 * options.get("weight_decay", 0) * after
        optimizer.step()
        torchs.step()
        assert all(map(torch.equal, map(exact, grads), [twin.grad for twin in twins]))
    for param, twin in zip(params, twins, strict=True):
        assert_close(param, twin, terms=4)
    backend.assert_ran("optimizers/momentum_sgd" if options else "optimizers/sgd")


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"adam_w_mode": False},
        {"bias_correction": False, "grad_averaging": False},
        {"use_nvlamb": True},
        {"max_grad_norm": 1000.0},
    ],
    ids=str,
)
def test_lamb(backend, more):
    """The first group decays and the second does not; both are clipped by one norm."""
    decayed = [*parameters(backend), nn.Parameter(torch.zeros(5, device=backend.device))]
    groups = [{"params": decayed}, {"params": parameters(backend), "weight_decay": 0.0}]
    optimizer = FusedLAMB(groups, lr=0.1, betas=(0.8, 0.9), **more)
    params = [param for group in groups for param in group["params"]]
    models = [
        reference.Lamb(param, 0.1, (0.8, 0.9), 1e-6, decay, **more)
        for group, decay in zip(groups, (0.01, 0.0), strict=True)
        for param in group["params"]
    ]
    for _ in range(3):
        grads = reference.clipped(give_gradients(backend, params), more.get("max_grad_norm", 1.0))
        optimizer.step()
        for model, grad in zip(models, grads, strict=True):
            model.step(grad)
    for model, param in zip(models, params, strict=True):
        model.check(param, optimizer.state[param])
    assert [group["step"] for group in optimizer.state_dict()["param_groups"]] == [3, 3]
    backend.assert_ran("optimizers/lamb")


@pytest.mark.parametrize(("kind", "options"), [(FusedSGD, {"momentum": 0.9}), (FusedLAMB, {})])
def test_fp16_parameters_keep_fp32_state_through_a_checkpoint(kind, options):
    param, unused = nn.Parameter(torch.randn(40).half()), nn.Parameter(torch.ones(3))
    start, optimizer = param.clone(), kind([param, unused], 0.1, **options)
    param.grad = torch.randn(40).half()
    optimizer.step()
    twin = copy.deepcopy(param)
    resumed = kind([twin, unused], 0.5, **options)
    resumed.load_state_dict(optimizer.state_dict())
    param.grad = twin.grad = torch.randn(40).half()
    optimizer.step()
    resumed.step()
    assert torch.equal(twin, param) and not torch.equal(param, start)
    assert unused.eq(1).all()
    assert {value.dtype for value in resumed.state[twin].values()} == {torch.float32}
    torch.testing.assert_close(resumed.state[twin], optimizer.state[param], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        (FusedSGD, {"nesterov": True}, "nesterov"),
        (FusedSGD, {"momentum": -1}, "momentum"),
        (FusedLAMB, {"amsgrad": True}, "amsgrad"),
        (FusedLAMB, {"max_grad_norm": -1}, "max_grad_norm"),
    ],
)
def test_bad_options_are_named(kind, options, named):
    with pytest.raises((RuntimeError, ValueError), match=named):
        kind([torch.ones(1)], 0.1, **options)


def test_sgd_does_not_count_a_refused_step_as_its_first():
    good, bad = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(3))
    optimizer = FusedSGD([{"params": [good]}, {"params": [bad]}], 1.0, 0.9, dampening=0.9)
    good.grad, bad.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    bad.grad = None
    optimizer.step()
    assert good.eq(-1).all()
