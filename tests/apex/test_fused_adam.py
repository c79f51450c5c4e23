import copy
import pickle

import pytest
import torch
from torch import float16, float32, nn

import fused_adam_cuda
from apex.contrib import optimizers as contrib
from apex.optimizers import FusedAdam
from tests.apex import reference
from tests.apex.models import give_gradients, parameters

OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.2}


def follow(backend, optimizer, params, models, steps=3, max_norm=0):
    for _ in range(steps):
        grads = reference.clipped(give_gradients(backend, params), max_norm, 1e-6)
        optimizer.step()
        for model, grad in zip(models, grads, strict=True):
            model.step(grad)
    backend.assert_ran("optimizers/adam")


def check(optimizer, params, models):
    for model, param in zip(models, params, strict=True):
        model.check(param, optimizer.state[param])


@pytest.mark.parametrize(
    ("kind", "keywords", "moved"),
    [
        (FusedAdam, {}, 0.110),
        (FusedAdam, {"max_grad_norm": 0.0}, 0.1032),
        (FusedAdam, {"eps_inside_sqrt": False}, 0.1032),
        (contrib.FusedAdam, {}, 0.1032),
    ],
)
def test_keywords_choose_the_generation(kind, keywords, moved):
    param = nn.Parameter(torch.ones(1))
    param.grad = torch.ones(1)
    kind([param], lr=0.1, weight_decay=0.1, **keywords).step()
    assert 1 - param.item() == pytest.approx(moved, abs=5e-5)


@pytest.mark.parametrize(
    "more", [{}, {"adam_w_mode": False}, {"bias_correction": False}, {"capturable": True}], ids=str
)
def test_later_formula(backend, more):
    params = parameters(backend)
    optimizer = FusedAdam(params, **OPTIONS, **more)
    models = [reference.Adam(param, **OPTIONS, **more) for param in params]
    follow(backend, optimizer, params, models)
    check(optimizer, params, models)
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["step"] == 3
    assert saved["state"][0].keys() == {"exp_avg", "exp_avg_sq"}


def test_master_weights(backend):
    params = parameters(backend, float16)
    optimizer = FusedAdam(params, **OPTIONS, master_weights=True)
    models = [reference.Adam(param, **OPTIONS) for param in params]
    follow(backend, optimizer, params, models)
    for model, param in zip(models, params, strict=True):
        master = optimizer.state[param]["master"]
        model.check(master, optimizer.state[param])
        assert torch.equal(param, master.half())


def test_capturable_takes_the_scale_of_a_grad_scaler(backend):
    param = nn.Parameter(backend.randn(40))
    optimizer, model = (
        FusedAdam([param], **OPTIONS, capturable=True),
        reference.Adam(param, **OPTIONS),
    )
    scaler = torch.amp.GradScaler(backend.device.type)
    for overflows in (False, True, False):
        grad = backend.randn(40) * (torch.inf if overflows else 1)
        scaler.scale((param * grad).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if not overflows:
            model.step(grad)
    check(optimizer, [param], [model])
    assert optimizer.param_groups[0]["step"].tolist() == [2]
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize(
    "more",
    [{}, {"eps_inside_sqrt": True}, {"bias_correction": False}, {"max_grad_norm": 0.5}],
    ids=str,
)
def test_formula_of_2019(backend, more):
    params = parameters(backend)
    optimizer = contrib.FusedAdam(params, **OPTIONS, **more)
    models = [reference.Adam2019(param, **OPTIONS, **more) for param in params]
    follow(backend, optimizer, params, models, max_norm=more.get("max_grad_norm"))
    check(optimizer, params, models)
    assert optimizer.state[params[0]]["step"] == 3


def test_positions_of_2019():
    optimizer = contrib.FusedAdam([torch.ones(1)], 0.1, True, (0.9, 0.99), 1e-8, True, 0.2, 5.0)
    group = optimizer.param_groups[0]
    assert (optimizer.eps_mode, group["weight_decay"], group["max_grad_norm"]) == (0, 0.2, 5.0)


@pytest.mark.parametrize("gives_norms", [False, True])
def test_step_of_2019_unscales_clips_each_group_and_copies(backend, gives_norms):
    groups = [parameters(backend), parameters(backend)]
    optimizer = FusedAdam([{"params": group} for group in groups], **OPTIONS, max_grad_norm=1.0)
    models = [[reference.Adam2019(param, **OPTIONS) for param in group] for group in groups]
    outputs = [parameters(backend, float16) for _ in groups]
    grads = [give_gradients(backend, *pair) for pair in zip(outputs, (64, 0.5), strict=True)]
    norms = list(map(reference.total_norm, grads))
    assert norms[0] / 64 > 1 > norms[1] / 64
    optimizer.step(None, grads, outputs, 64.0, norms if gives_norms else None)
    for index, group in enumerate(groups):
        true = reference.clipped([grad.double() / 64 for grad in grads[index]], 1.0, 1e-6)
        for model, grad in zip(models[index], true, strict=True):
            model.step(grad)
        check(optimizer, group, models[index])
        assert all(map(torch.equal, outputs[index], [param.half() for param in group]))
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("eps_mode", [0, 1])
@pytest.mark.parametrize("output", ["half", "empty", "alias"])
def test_extension(backend, output, eps_mode):
    p = backend.randn(7, 40)
    p_out = {"half": torch.empty_like(p).half(), "empty": torch.tensor([]), "alias": p.data}[output]
    m, v = torch.zeros_like(p), torch.zeros_like(p)
    model = reference.Adam2019(p, **OPTIONS, eps_inside_sqrt=eps_mode == 0)
    for step in (1, 2, 3):
        grad = backend.randn(7, 40, dtype=float16) * 128
        fused_adam_cuda.adam(
            p, p_out, m, v, grad, 0.1, 0.8, 0.9, 1e-2, 128.0, step, eps_mode, 1, 0.2
        )
        model.step(grad.double() / 128)
    model.check(p, {"exp_avg": m, "exp_avg_sq": v})
    assert output == "empty" or torch.equal(p_out, p.to(p_out.dtype))
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("writer", ["later", "2019", "torch"])
@pytest.mark.parametrize(
    ("kind", "formula"), [(FusedAdam, reference.Adam), (contrib.FusedAdam, reference.Adam2019)]
)
def test_checkpoints_of_apex_and_torch_continue(backend, writer, kind, formula):
    params = parameters(backend)
    models = [formula(param, **OPTIONS) for param in params]
    # torch used to number parameters by their addresses.
    keys = [140_000 + 64 * index for index in range(len(params))]
    group, states = {**OPTIONS, "params": keys}, {}
    for key, model in zip(keys, models, strict=True):
        states[key] = {
            "exp_avg": torch.randn(model.p.shape),
            "exp_avg_sq": torch.rand(model.p.shape),
        }
        model.m, model.v, model.t = *(value.double() for value in states[key].values()), 5
        states[key] |= {"later": {}, "2019": {"step": 5}, "torch": {"step": torch.tensor(5.0)}}[
            writer
        ]
    group |= {
        "later": {"bias_correction": True, "step": 5},
        "2019": {"bias_correction": True, "max_grad_norm": 0.0},
        "torch": {"amsgrad": False, "maximize": False, "foreach": None},
    }[writer]
    saved = {"state": states, "param_groups": [group]}
    before = copy.deepcopy(saved)

    optimizer = kind(params)
    optimizer.load_state_dict(saved)
    follow(backend, optimizer, params, models, steps=2)
    check(optimizer, params, models)
    torch.testing.assert_close(saved["state"], before["state"], rtol=0, atol=0)


@pytest.mark.parametrize("more", [{}, {"master_weights": True}, {"max_grad_norm": 1.0}], ids=str)
@pytest.mark.parametrize("how", ["state_dict", "pickle", "deepcopy"])
def test_an_fp16_run_resumes_bit_for_bit(how, more):
    def step(optimizer, grad):
        optimizer.param_groups[0]["params"][0].grad = grad
        optimizer.step()

    param, grads = nn.Parameter(torch.randn(40).half()), torch.randn(3, 40).half() / 1000
    optimizer = FusedAdam([param], **more)
    step(optimizer, grads[0])
    if how == "state_dict":
        twin = FusedAdam([copy.deepcopy(param)], **more)
        twin.load_state_dict(optimizer.state_dict())
    else:
        twin = (
            copy.deepcopy(optimizer) if how == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
        )
    for grad in grads[1:]:
        step(optimizer, grad)
        step(twin, grad)
    assert torch.equal(twin.param_groups[0]["params"][0], param)
    ours, theirs = (each.state_dict()["state"][0] for each in (optimizer, twin))
    assert theirs["exp_avg_sq"].dtype == float32
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    optimizer = FusedAdam([nn.Parameter(torch.ones(3))], lr=0.5)
    state = {"exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(4)}
    with pytest.raises(ValueError, match="exp_avg_sq of parameter 0 has shape"):
        optimizer.load_state_dict({"state": {0: state}, "param_groups": [{"params": [0], "lr": 1}]})
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert not optimizer.state


@pytest.mark.parametrize("kind", [FusedAdam, contrib.FusedAdam])
def test_a_sparse_gradient_is_refused_before_any_group_changes(kind):
    dense, sparse = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    dense.grad, sparse.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        kind([{"params": [dense]}, {"params": [sparse]}]).step()
    assert dense.eq(1).all()


@pytest.mark.parametrize(
    ("set_grad_none", "arguments", "is_none"),
    [(True, {}, True), (False, {}, False), (False, {"set_to_none": True}, True)],
)
def test_zero_grad(set_grad_none, arguments, is_none):
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    FusedAdam([param], set_grad_none=set_grad_none).zero_grad(**arguments)
    assert param.grad is None if is_none else not param.grad.any()


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"amsgrad": True}, "amsgrad"),
        ({"amsgrad": True, "max_grad_norm": 1.0}, "amsgrad"),
        ({"amp_scale_adjustment": 2.0}, "amp_scale_adjustment"),
        ({"adam_w_mode": False, "max_grad_norm": 1.0}, "adam_w_mode"),
        ({"lr": -1.0}, "lr"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(keywords, named):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=named):
        FusedAdam([torch.ones(1)], **keywords)
