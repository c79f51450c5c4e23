import copy

import pytest
import torch
from torch import bfloat16, float16, float32, nn

from halfstep.optimizers import FusedAdam
from tests.optimizers.reference import (
    assert_identical,
    give_gradients,
    make_params,
    snapshot,
    through_a_file,
    under_way,
    wide,
)
from tests.support.compare import DTYPES, assert_close

SHAPES = [(5, 7), (3,)]


def twins_of(params):
    return [nn.Parameter(param.detach().clone()) for param in params]


def step_both(backend, first, second):
    params, twins = first.param_groups[0]["params"], second.param_groups[0]["params"]
    give_gradients(backend, params)
    for param, twin in zip(params, twins, strict=True):
        twin.grad = param.grad.to(twin)
    first.step()
    second.step()


@pytest.mark.parametrize("dtype", DTYPES)
def test_state_is_complete_before_the_first_step(dtype):
    state = FusedAdam([nn.Parameter(torch.ones(3, dtype=dtype))]).state_dict()
    expected = {"step": torch.zeros(()), "exp_avg": torch.zeros(3), "exp_avg_sq": torch.zeros(3)}
    if dtype != float32:
        expected["master"] = torch.ones(3)
    assert_identical(state["state"], {0: expected})
    assert state["version"] == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weights_first", [True, False])
def test_resumes_bit_for_bit(backend, dtype, weights_first):
    model, fresh = (nn.ParameterList(make_params(backend, SHAPES, dtype)) for _ in range(2))
    optimizer, resumed = under_way(model.parameters()), FusedAdam(fresh.parameters())
    optimizer.step()
    loads = [(fresh, model.state_dict()), (resumed, optimizer.state_dict())]
    for target, state in loads if weights_first else reversed(loads):
        target.load_state_dict(through_a_file(state))
    assert_identical(snapshot(resumed), snapshot(optimizer))
    step_both(backend, optimizer, resumed)
    assert_identical(snapshot(resumed), snapshot(optimizer))
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("dtype", DTYPES)
def test_loading_shares_no_tensor(backend, dtype):
    params = make_params(backend, SHAPES, dtype)
    source = under_way(params, lr=torch.tensor(0.1))
    loaded = FusedAdam(twins_of(params), lr=torch.tensor(0.5))
    lr = loaded.param_groups[0]["lr"]
    loaded.load_state_dict(source.state_dict())
    before = snapshot(loaded)
    source.step()
    source.param_groups[0]["lr"].zero_()
    assert_identical(snapshot(loaded), before)
    assert loaded.param_groups[0]["lr"] is lr  # a CUDA graph may hold its address
    assert lr == 0.1


def test_groups_that_share_a_tensor_lr_each_get_their_own():
    def groups():
        return [{"params": [nn.Parameter(torch.ones(2))]} for _ in range(2)]

    source, loaded = FusedAdam(groups(), lr=0.5), FusedAdam(groups(), lr=torch.tensor(1.0))
    source.param_groups[1]["lr"] = 0.25
    loaded.load_state_dict(source.state_dict())
    assert [group["lr"].item() for group in loaded.param_groups] == [0.5, 0.25]


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("peer", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("layout", ["torch", "apex"])
def test_continues_a_foreign_checkpoint(backend, dtype, peer, layout):
    twins = [nn.Parameter(wide(param)) for param in make_params(backend, SHAPES, dtype)]
    theirs = peer(twins, lr=0.03, betas=(0.8, 0.95), weight_decay=0.2)
    for _ in range(3):
        for twin in twins:
            twin.grad = torch.randn_like(twin)
        theirs.step()
    params = [nn.Parameter(twin.detach().to(backend.device, dtype)) for twin in twins]
    for twin, param in zip(twins, params, strict=True):
        twin.data = wide(param)

    saved = through_a_file(theirs.state_dict())
    ours = FusedAdam(params)
    if layout == "apex":  # it counts steps by group, and does not save adam_w_mode
        ours = FusedAdam(params, adam_w_mode=peer is torch.optim.AdamW)
        for state in saved["state"].values():
            del state["step"]
        kept = {k: saved["param_groups"][0][k] for k in ("params", "lr", "betas", "eps")}
        saved["param_groups"] = [{**kept, "weight_decay": 0.2, "bias_correction": True, "step": 3}]
    ours.load_state_dict(saved)
    step_both(backend, ours, theirs)
    for twin, param in zip(twins, params, strict=True):
        assert_close(ours.state[param].get("master", param), twin.detach())
        assert ours.state[param]["step"] == 4


@pytest.mark.parametrize("dtype", [float32, float16])
def test_torch_adamw_continues_ours(backend, dtype):
    params = make_params(backend, SHAPES, dtype)
    ours = under_way(params)
    twins = [nn.Parameter(wide(param)) for param in params]
    theirs = torch.optim.AdamW(twins)
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    step_both(backend, ours, theirs)
    for twin, param in zip(twins, params, strict=True):
        assert_close(ours.state[param].get("master", param), twin.detach())


def test_parameter_with_no_saved_state_starts_afresh(backend):
    params = make_params(backend, SHAPES, float16)
    optimizer = under_way(params)
    optimizer.load_state_dict(torch.optim.AdamW(twins_of(params)).state_dict())
    assert_identical(optimizer.state_dict()["state"], FusedAdam(params).state_dict()["state"])


def test_state_dict_hooks_run():
    optimizer, calls = FusedAdam([nn.Parameter(torch.ones(2))]), []
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["inner"])
    optimizer.register_load_state_dict_post_hook(calls.append)
    optimizer.load_state_dict({"inner": optimizer.state_dict()})
    assert calls == [optimizer]


DAMAGE = {
    "version 3, but this halfstep reads up to version 2": lambda s: s.update(version=3),
    "lacks 'state'": lambda s: s.pop("state"),
    "'state' must be a dict": lambda s: s.update(state=[]),
    "'param_groups' must be a list": lambda s: s.update(param_groups=None),
    "has 2 parameter groups": lambda s: s["param_groups"].append({"params": []}),
    r"sizes \[1\], but these have \[2\]": lambda s: s["param_groups"][0]["params"].pop(),
    "group 0 lacks 'betas'": lambda s: s["param_groups"][0].pop("betas"),
    "amsgrad": lambda s: s["param_groups"][0].update(amsgrad=True),
    "lr must be": lambda s: s["param_groups"][0].update(lr=float("nan")),
    "state of parameter 'bias' must be a dict": lambda s: s["state"].update({1: [0.5]}),
    "'bias' lacks 'exp_avg_sq'": lambda s: s["state"][1].pop("exp_avg_sq"),
    "exp_avg of parameter 'bias' has shape": lambda s: s["state"][1].update(exp_avg=torch.ones(1)),
    "master of parameter 'bias' must be a Tensor": lambda s: s["state"][1].update(master=1.0),
    "meta tensor": lambda s: s["state"][1].update(master=torch.ones(3, device="meta")),
    "step of parameter 'bias'": lambda s: s["state"][1].update(step=torch.tensor(torch.nan)),
}


@pytest.mark.parametrize("text", DAMAGE)
def test_state_that_does_not_fit_is_refused_by_name(text):
    source, optimizer = (
        under_way(nn.Linear(4, 3).half().named_parameters(), lr=lr) for lr in (0.1, 0.2)
    )
    saved, before = copy.deepcopy(source.state_dict()), snapshot(optimizer)
    DAMAGE[text](saved)
    with pytest.raises((ValueError, TypeError), match=text):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
