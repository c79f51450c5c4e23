"""Options that Apex keeps outside its groups survive a checkpoint, or loading is refused."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from apex import optimizers as apex
from halfstep import optimizers as ours
from halfstep.amp import MixedPrecision


def build(kind, device="cpu", **options):
    param = nn.Parameter(torch.linspace(1, 2, 5, device=device))
    return kind([param], **{"lr": 0.1, "weight_decay": 0.5} | options)


def stepped(optimizer):
    [param] = optimizer.param_groups[0]["params"]
    param.grad = param.detach().cos()
    optimizer.step()
    return param.detach()


def through_a_file(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_continues(source, target):
    target.param_groups[0]["params"][0].data.copy_(stepped(source))
    target.load_state_dict(through_a_file(source))
    torch.testing.assert_close(stepped(target), stepped(source))


@pytest.mark.parametrize("value", [False, True])
@pytest.mark.parametrize(
    ("saver", "loader", "mode"),
    [
        (apex.FusedAdam, ours.FusedAdam, "adam_w_mode"),
        (apex.FusedLAMB, ours.FusedLAMB, "adam_w_mode"),
        (apex.FusedMixedPrecisionLamb, ours.FusedLAMB, "adam_w_mode"),
        (apex.FusedLAMB, ours.FusedLAMB, "use_nvlamb"),
    ],
)
def test_halfsteps_optimizers_take_the_saved_mode(backend, saver, loader, mode, value):
    decay = 0 if mode == "use_nvlamb" else 0.5
    source = build(saver, backend.device, weight_decay=decay, **{mode: value})
    assert_continues(source, build(loader, backend.device, **{mode: not value}))


sgd = partial(apex.FusedSGD, momentum=0.9)


@pytest.mark.parametrize("value", [False, True])
@pytest.mark.parametrize(
    ("saver", "loader", "mode"),
    [
        (apex.FusedAdam, apex.FusedAdam, "adam_w_mode"),
        (apex.FusedAdam, apex.FusedAdam, "eps_inside_sqrt"),
        (apex.FusedLAMB, apex.FusedLAMB, "use_nvlamb"),
        (ours.FusedLAMB, apex.FusedLAMB, "use_nvlamb"),
        (ours.FusedLAMB, apex.FusedMixedPrecisionLamb, "adam_w_mode"),
        (apex.FusedAdagrad, apex.FusedAdagrad, "adagrad_w_mode"),
        (apex.FusedNovoGrad, apex.FusedNovoGrad, "reg_inside_moment"),
        (sgd, sgd, "wd_after_momentum"),
    ],
)
def test_apexs_optimizers_refuse_another_mode(saver, loader, mode, value):
    source = build(saver, **{mode: value})
    assert_continues(source, build(loader, **{mode: value}))
    target = build(loader, **{mode: not value})
    with pytest.raises(ValueError, match=f"{mode}={value}"):
        target.load_state_dict(source.state_dict())
    assert not target.state


def test_a_mode_that_only_apex_has_is_refused_if_it_matters():
    late, plain = partial(sgd, wd_after_momentum=True), partial(ours.FusedSGD, momentum=0.9)
    for saver, loader in [(late, plain), (plain, late)]:
        with pytest.raises(ValueError, match="wd_after_momentum"):
            build(loader).load_state_dict(build(saver).state_dict())
        assert_continues(build(saver, weight_decay=0), build(loader))


def test_lamb_saves_the_clipping_that_is_in_force():
    source = build(apex.FusedLAMB, max_grad_norm=0.1, eps=0.1)
    source.param_groups[0]["max_grad_norm"] = 9.0
    assert_continues(source, build(ours.FusedLAMB))


def test_apex_reads_the_file_and_its_own_files_keep_the_constructors_mode():
    source = build(apex.FusedAdam, adam_w_mode=False)
    stepped(source)
    saved = through_a_file(source)
    theirs = torch.optim.Optimizer([nn.Parameter(torch.ones(5))], {})  # Apex inherits its loading
    theirs.load_state_dict(saved)
    assert theirs.param_groups[0]["step"] == 1
    del saved["param_groups"][0]["modes"]
    for mode in (False, True):
        target = build(ours.FusedAdam, adam_w_mode=mode)
        target.load_state_dict(saved)
        assert target.param_groups[0]["adam_w_mode"] == mode


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("mode", [False, True])
def test_a_distributed_checkpoint_from_before_modes_were_saved_loads(tmp_path, mode):
    def run():
        model = nn.Linear(2, 1)
        optimizer = apex.FusedAdam(model.parameters(), adam_w_mode=mode)
        return model, MixedPrecision(model, optimizer, loss_scale=8)

    (model, old), (_, new) = run(), run()
    old.backward(model(torch.ones(2)).sum())
    old.step()
    saved = copy.deepcopy(old.state_dict())
    del saved["optimizer"]["param_groups"][0]["modes"]
    dcp.save(saved, checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=not mode)
    dcp.load(state := new.state_dict(), checkpoint_id=tmp_path, planner=planner)
    new.load_state_dict(state)
    assert new.state_dict()["optimizer"]["param_groups"][0]["step"] == 1
