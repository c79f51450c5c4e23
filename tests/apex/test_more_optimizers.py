"""FusedAdagrad, FusedNovoGrad, FusedMixedPrecisionLamb and LARC."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import bfloat16, float16, nn

from apex import amp
from apex.fp16_utils import FP16_Optimizer
from apex.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
)
from apex.parallel.LARC import LARC
from tests.apex import reference
from tests.apex.models import Linear, backward, give_gradients, gradient, parameters, without_syncs
from tests.apex.reference import exact
from tests.support.compare import assert_close

OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
KINDS = {
    "adagrad": partial(FusedAdagrad, weight_decay=0.1),
    "novograd": partial(FusedNovoGrad, lr=0.1, weight_decay=0.1),
    "lamb": partial(FusedMixedPrecisionLamb, lr=0.1, reduced_precision_dtype=float16),
    "larc": lambda params: LARC(FusedSGD(params, 0.1, 0.9, weight_decay=0.1)),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def follow(backend, optimizer, params, models):
    for _ in range(3):
        for model, grad in zip(models, give_gradients(backend, params), strict=True):
            model.step(grad)
        optimizer.step()
    for model, param in zip(models, params, strict=True):
        assert_close(param, model.p)


@pytest.mark.parametrize("decoupled", [False, True])
def test_adagrad(backend, decoupled):
    params = parameters(backend)
    optimizer = FusedAdagrad(params, 0.1, 1e-3, 0.2, adagrad_w_mode=decoupled)
    models = [reference.Adagrad(param, 0.1, 1e-3, 0.2, decoupled) for param in params]
    follow(backend, optimizer, params, models)
    backend.assert_ran("optimizers/decayed_adagrad")


def test_adagrad_continues_torchs():
    ours, theirs = (nn.Parameter(torch.ones(5, dtype=torch.float64)) for _ in range(2))
    optimizer, torchs = FusedAdagrad([ours]), torch.optim.Adagrad([theirs], 0.3)
    ours.grad = theirs.grad = torch.randn(5).double()
    torchs.step()
    ours.data.copy_(theirs)
    optimizer.load_state_dict(torchs.state_dict())
    optimizer.step()
    torchs.step()
    assert_close(ours, theirs)
    with pytest.raises(ValueError, match="lr_decay"):
        optimizer.load_state_dict(torch.optim.Adagrad([theirs], lr_decay=0.1).state_dict())


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"reg_inside_moment": True},
        {"norm_type": 0},
        {"init_zero": True},
        {"bias_correction": False, "grad_averaging": False},
    ],
    ids=str,
)
def test_novograd(backend, more):
    params = parameters(backend)
    models = [reference.NovoGrad(param, **OPTIONS, **more) for param in params]
    follow(backend, FusedNovoGrad(params, **OPTIONS, **more), params, models)
    backend.assert_ran("optimizers/momentum_sgd")


def test_novograd_loads_the_norms_that_apex_keeps_in_the_group():
    params = [nn.Parameter(torch.ones(2, dtype=t)) for t in (None, float16, None, None)]
    optimizer = FusedNovoGrad(params)
    saved = optimizer.state_dict()
    saved["state"] = {index: {"exp_avg": params[index].detach()} for index in (0, 1, 3)}
    saved["param_groups"][0].update(
        step=4, exp_avg_sq=[torch.tensor([5.0]), torch.tensor([6, 7.0])]
    )
    optimizer.load_state_dict(saved)
    norms = [optimizer.state[param].get("grad_norm") for param in params]
    assert norms == [6, 5, None, 7]
    assert optimizer.param_groups[0]["step"] == 4


def test_novograd_and_lamb_refuse_each_other_s_state():
    param = nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    novograd, lamb = FusedNovoGrad([param]), FusedLAMB([param])
    lamb.step()
    with pytest.raises(ValueError, match="another optimizer"):
        novograd.load_state_dict(lamb.state_dict())


@pytest.mark.parametrize("way", ["scaler.step", "unscale_ first", "grad_scaler="])
def test_mixed_precision_lamb_under_a_grad_scaler(backend, way):
    dtype = torch.float32 if way == "unscale_ first" else float16  # GradScaler refuses fp16 there
    param = nn.Parameter(backend.randn(40, dtype=dtype))
    optimizer = FusedMixedPrecisionLamb([param], step=2, reduced_precision_dtype=float16, **OPTIONS)
    model = reference.Lamb(param, **OPTIONS)
    model.t = 2
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=64)
    for overflows in (False, True, False):
        grad = gradient(backend.device) * (torch.inf if overflows else 1)
        scaler.scale((param.float() * grad).sum()).backward()
        if way == "unscale_ first":
            scaler.unscale_(optimizer)
        optimizer.step(grad_scaler=scaler) if way == "grad_scaler=" else scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if not overflows:
            model.step(*reference.clipped([grad], 1.0))
    model.check(optimizer.state[param].get("master", param), optimizer.state[param])
    assert_close(param, model.p)
    group = optimizer.param_groups[0]
    assert (group["step"].tolist(), group["lr"].device) == ([4], param.device)
    assert scaler.get_scale() == 32
    backend.assert_ran("optimizers/lamb")


def test_capturable_adam_leaves_true_gradients_under_a_grad_scaler(backend):
    param, grad = nn.Parameter(backend.randn(40)), gradient(backend.device)
    optimizer = FusedAdam([param], capturable=True)
    scaler = torch.amp.GradScaler(backend.device.type)
    scaler.scale((param * grad).sum()).backward()
    scaler.step(optimizer)
    assert torch.equal(param.grad, grad)


def test_a_subclass_steps_adam_s_masters_itself(backend):
    """As NeMo's MegatronFusedAdam does."""
    params = [nn.Parameter(backend.randn(40, dtype=dtype)) for dtype in (float16, torch.float32)]
    optimizer = FusedAdam(params, **OPTIONS, capturable=True, master_weights=True)
    models, group = [reference.Adam(p, **OPTIONS) for p in params], optimizer.param_groups[0]
    for _ in range(2):
        group["step"] += 1
        grads, masters = give_gradients(backend, params), optimizer.param_groups_master[0]["params"]
        for param, grad, master, model in zip(params, grads, masters, models, strict=True):
            model.step(grad)
            moments = [optimizer.state[param][key] for key in ("exp_avg", "exp_avg_sq")]
            lists = [[tensor.data] for tensor in (grad, param, *moments, master)]
            options = (
                group["lr"],
                0.8,
                0.9,
                1e-3,
                group["step"],
                1,
                1,
                0.2,
                grad.new_ones(1).float(),
            )
            flag = optimizer._dummy_overflow_buf
            optimizer.multi_tensor_adam_capturable_master(65536, flag, lists, *options)
            model.check(master)
            assert torch.equal(param, master.to(param.dtype))


def test_sgd_needs_no_lr_if_each_group_has_one():
    param = nn.Parameter(torch.ones(1))
    param.grad = torch.ones(1)
    optimizer = FusedSGD([{"params": [param], "lr": 0.25}], momentum=0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    copy.deepcopy(optimizer).step()
    optimizer.step()
    assert param.item() == 0.75
    with pytest.raises(ValueError, match="lr"):
        FusedSGD([param])


@pytest.mark.parametrize("clip", [False, True])
def test_larc(backend, clip):
    params = [*parameters(backend), nn.Parameter(torch.zeros(5, device=backend.device))]
    optimizer = LARC(torch.optim.SGD(params, 0.02, weight_decay=0.2), 0.02, clip)
    grads, expected = give_gradients(backend, params), []
    grads[0].mul_(0.1)  # whose rate is beyond the clip
    for weight, grad in zip(map(exact, params), map(exact, grads), strict=True):
        if weight.any():
            rate = 0.02 * weight.norm() / (grad.norm() + 0.2 * weight.norm() + 1e-8)
            grad = (grad + 0.2 * weight) * (min(rate / 0.02, 1) if clip else rate)
        expected.append(grad)
    optimizer.step()
    for param, grad in zip(params, expected, strict=True):
        assert_close(param.grad, grad)
    assert optimizer.param_groups[0]["weight_decay"] == 0.2
    backend.assert_ran("amp/scaled_norms")


def test_larc_restores_the_decay_after_a_step_that_fails():
    param = nn.Parameter(torch.ones(2))
    param.grad, inner = torch.ones(2), torch.optim.SGD([param], weight_decay=0.2)
    inner.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        LARC(inner).step()
    assert inner.param_groups[0]["weight_decay"] == 0.2


@each_kind
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_follows_fp32_and_skips_an_overflow(backend, kind, level):
    model = Linear().half().float().to(backend.device)
    plain = copy.deepcopy(model)
    optimizer, twin = kind(model.parameters()), kind(plain.parameters())
    assert amp.initialize(model, optimizer, opt_level=level, verbosity=0)[1] is optimizer
    for overflows in (False, True, False):
        grad = gradient(backend.device)
        backward(model(grad * (torch.inf if overflows else 1)), optimizer)
        assert optimizer._amp_stash.already_patched == overflows
        optimizer.step()
        optimizer.zero_grad()
        if not overflows:
            plain.weight.grad = grad
            twin.step()
    assert_close(next(amp.master_params(optimizer)), exact(plain.weight))
    assert_close(model.weight, exact(plain.weight))


@each_kind
@pytest.mark.parametrize("way", ["state_dict", "pickle"])
def test_fp16_parameters_resume_bit_for_bit(backend, kind, way):
    params = [*parameters(backend, float16), nn.Parameter(backend.randn(3))]
    optimizer = kind(params)
    give_gradients(backend, params[:-1])  # the last has its first gradient later
    optimizer.step()
    if way == "pickle":
        twins, resumed = pickle.loads(pickle.dumps((params, optimizer)))
    else:
        resumed = kind(twins := copy.deepcopy(params))
        resumed.load_state_dict(optimizer.state_dict())
    for twin, grad in zip(twins, give_gradients(backend, params), strict=True):
        twin.grad = grad.clone()
    with without_syncs(backend):
        optimizer.step()
    resumed.step()
    assert all(map(torch.equal, twins, params))
    assert {value.dtype for value in resumed.state[twins[0]].values()} == {torch.float32}


@each_kind
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_strided_tied_parameter_with_a_transposed_gradient(backend, kind):
    base, grad = backend.randn(12, 6), backend.randn(6, 6).T
    before, dense = base.clone(), nn.Parameter(base[::2].clone())
    strided = nn.Parameter(base[::2])
    strided.grad, dense.grad = grad, grad.contiguous()
    kind([strided, strided]).step()
    kind([dense]).step()
    assert_close(strided, exact(dense))
    assert torch.equal(base[1::2], before[1::2]) and not torch.equal(base, before)


@each_kind
def test_a_sparse_gradient_is_refused_before_anything_changes(kind):
    good, bad = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    good.grad, bad.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        kind([{"params": [good]}, {"params": [bad]}]).step()
    assert good.eq(1).all() and good.grad.eq(1).all()


@each_kind
def test_a_step_between_forward_and_backward_is_an_error(backend, kind):
    param = nn.Parameter(backend.randn(3))
    param.grad, loss = backend.randn(3), param.square().sum()
    kind([param]).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (FusedNovoGrad, {"norm_type": 1}),
        (FusedNovoGrad, {"amsgrad": True}),
        (FusedAdagrad, {"eps": -1.0}),
        (FusedMixedPrecisionLamb, {"step": -1}),
    ],
)
def test_bad_options_are_named(kind, options):
    with pytest.raises((RuntimeError, ValueError), match=next(iter(options))):
        kind([torch.ones(1)], **options)


@pytest.mark.parametrize("kind", [FusedAdagrad, FusedNovoGrad, FusedMixedPrecisionLamb])
def test_small_updates_add_up_in_a_bf16_weight_and_an_edit_is_kept(backend, kind):
    params = [nn.Parameter(torch.ones(4, dtype=t, device=backend.device)) for t in (bfloat16, None)]
    optimizer = kind(params, 1e-3, weight_decay=0.1)
    for step in range(40):
        for param in params:
            param.grad = torch.ones_like(param)
            if step == 10:
                param.data.fill_(0.75)
        optimizer.step()
    assert torch.equal(params[0], params[1].bfloat16()) and params[0].lt(0.75).all()


def test_fp16_optimizer_around_larc(backend):
    model = Linear().half().to(backend.device)
    plain, grad = copy.deepcopy(model).float(), gradient(backend.device)
    optimizer = FP16_Optimizer(KINDS["larc"](model.parameters()), 8.0)
    optimizer.backward(model(grad))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    plain.weight.grad = grad
    KINDS["larc"](plain.parameters()).step()
    assert_close(optimizer.fp32_from_fp16_groups[0][0], exact(plain.weight))
