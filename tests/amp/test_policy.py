"""A policy on its own, with no optimizer."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from halfstep.amp import MixedPrecision
from halfstep.amp.forward.policy import Policy
from halfstep.normalization import FusedLayerNorm, FusedRMSNorm, fuse_norms
from halfstep.optimizers import FusedAdam
from tests.optimizers.reference import assert_identical


def network(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    return fuse_norms(nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 2))).to(device)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_lifting_gives_back_the_model_as_it_was(backend, level):
    model, input = network(backend.device), backend.randn(3, 8)
    original, params = copy.deepcopy(model), list(model.parameters())
    exact = Policy.of_level(level, torch.float16, keep_fp32="0").apply(model)
    assert model(input).dtype == torch.float16
    assert model[2].weight.dtype == (torch.float16 if level == "O2" else torch.float32)

    Policy.remove(model, exact)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), params, strict=True))
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
    assert vars(model).keys() == vars(original).keys()
    assert_identical(model.state_dict(), original.state_dict())
    assert torch.equal(model(input), original(input))


def test_a_policy_replaces_an_earlier_one():
    model, input = network("cpu"), torch.randn(3, 8)
    Policy.of_level("O2", torch.float16, keep_fp32="2").apply(model)
    assert model(input).dtype == torch.float32
    Policy.of_level("O1", torch.bfloat16).apply(model)
    assert model(input).dtype == torch.bfloat16


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_kept_norms_are_fused_before_or_after_wrapping(backend, level):
    policy, input = Policy.of_level(level, torch.float16, keep_fp32=["1", "2"]), backend.randn(3, 8)
    first = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8)).to(backend.device)
    last = copy.deepcopy(first)
    policy.apply(fuse_norms(first))
    policy.apply(last)
    fuse_norms(last)
    assert list(map(type, last)) == list(map(type, first))
    assert last(input).dtype == torch.float32 and torch.equal(last(input), first(input))
    Policy.remove(last, {})
    assert list(map(type, last)) == [nn.Linear, FusedLayerNorm, FusedRMSNorm]


def test_a_frozen_16_bit_base_stays_as_it_came_at_o1(backend):
    base, adapter = nn.Linear(8, 8).bfloat16().requires_grad_(False), nn.Linear(8, 2).bfloat16()
    model = nn.Sequential(base, nn.LayerNorm(8).bfloat16().requires_grad_(False), adapter)
    model.to(backend.device)
    address, start = base.weight.data_ptr(), adapter.weight.float()
    mp = MixedPrecision(model, FusedAdam(adapter.parameters()), loss_scale=8.0)
    mp.backward(nn.functional.mse_loss(model(backend.randn(4, 8)).float(), backend.randn(4, 2)))
    assert not mp.step().skipped
    assert (base.weight.dtype, base.weight.data_ptr()) == (torch.bfloat16, address)
    assert adapter.weight.dtype == torch.float32 and not adapter.weight.equal(start)


def test_frozen_weights_that_o2_rounded_are_exact_again_at_o1():
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2))
    exact, optimizer = model[0].weight.clone(), FusedAdam(model[1].parameters())
    for level in ("O2", "O1"):
        MixedPrecision(model, optimizer, level)
    assert model[0].weight.equal(exact)


@pytest.mark.extended
def test_torch_has_no_hook_of_ours_before_the_first_cast_or_after_the_last_release():
    script = """if True:
        import torch
        from halfstep.amp import MixedPrecision
        hooks = torch.nn.modules.module._global_module_registration_hooks
        counts, model = [len(hooks)], torch.nn.Linear(2, 2)
        mp = MixedPrecision(model, torch.optim.SGD(model.parameters()))
        counts.append(len(hooks))
        mp.release()
        assert [*counts, len(hooks)] == [0, 1, 0]
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
