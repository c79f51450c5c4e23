"""What subclasses of Apex's optimizers, and scripts that reach into them, count on."""

import copy

import pytest
import torch
from torch import nn

from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from tests.optimizers.reference import assert_identical

KINDS = pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB, FusedSGD])


def stepped(kind, lr=0.1):
    param = nn.Parameter(torch.arange(4.0))
    param.grad = torch.ones(4)
    optimizer = kind([param], lr=lr)
    optimizer.step()
    return optimizer


@KINDS
def test_loading_replaces_a_group_s_options(kind):
    optimizer = stepped(kind)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # which adds initial_lr
    optimizer.load_state_dict(stepped(kind, lr=0.5).state_dict())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1)
    assert optimizer.param_groups[0]["lr"] == 0.5


@KINDS
def test_a_subclass_has_its_own_version_and_upgrades_in_setstate(kind):
    class Versioned(kind):
        version = "2.0"

        def state_dict(self):
            return {**super().state_dict(), "version": 2}

        def __setstate__(self, state):
            super().__setstate__(state)
            self.param_groups[0].setdefault("added", 3)

    optimizer = stepped(Versioned)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["added"] == 3


@KINDS
def test_attributes_named_like_grad_scaler_s_are_the_subclass_s_own(kind):
    own = type("Own", (kind,), {"grad_scale": 1024.0, "found_inf": False})
    assert_identical(stepped(own).state_dict(), stepped(kind).state_dict())


@KINDS
@pytest.mark.parametrize("step", [None, "x", -3])
def test_a_bad_step_in_a_group_is_refused_before_anything_changes(kind, step):
    optimizer = stepped(kind)
    before, saved = copy.deepcopy(optimizer.state_dict()), stepped(kind, lr=0.5).state_dict()
    saved["state"], saved["param_groups"][0]["step"] = {}, step
    with pytest.raises((TypeError, ValueError), match="the saved step of group 0"):
        optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict(), before)


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_a_moment_that_was_deleted_or_rounded_is_restored_to_fp32(key):
    optimizer = stepped(FusedAdam)
    (state,) = optimizer.state.values()
    state[key] = state[key].half()
    optimizer.step()
    assert state[key].dtype == torch.float32
    del state[key]
    optimizer.step()
    assert state[key].tolist() == pytest.approx([0.1 if key == "exp_avg" else 0.001] * 4, 1e-4)
