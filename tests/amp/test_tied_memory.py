"""Two Parameters that were tied by ``b.data = a.data`` stay tied."""

import pytest
import torch
from torch import nn
from torch.optim import AdamW

from halfstep.amp import MixedPrecision
from halfstep.amp.forward.policy import Policy
from halfstep.optimizers import FusedAdam


def tied(device, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)).to(device, dtype)
    model[1].weight.data = model[0].weight.data.t()
    return model


def is_tied(model):
    first, second = model[0].weight, model[1].weight
    return first.data_ptr() == second.data_ptr() and torch.equal(first.t(), second)


@pytest.mark.parametrize("kept", [(), "0", "1"])
@pytest.mark.parametrize(("kind", "level"), [(FusedAdam, "O2"), (FusedAdam, "O3"), (AdamW, "O2")])
def test_training_follows_fp32(backend, kind, level, kept):
    model, plain, input = tied(backend.device), tied(backend.device), backend.randn(8, 4)
    options = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.0}
    optimizer = kind(model.parameters(), **options)
    mp = MixedPrecision(model, optimizer, level, loss_scale=128, keep_fp32=kept)
    assert model[0].weight.dtype == (torch.float32 if kept else torch.float16)
    reference = AdamW(plain.parameters(), foreach=False, **options)
    for _ in range(5):
        mp.backward(model(input).float().square().mean())
        assert not mp.step().skipped
        plain(input).square().mean().backward()
        reference.step()
        reference.zero_grad()
    assert is_tied(model)
    # Either parameter's own updates add up to about 0.05.
    torch.testing.assert_close(model[0].weight.float(), plain[0].weight, atol=2e-3, rtol=0)


def test_o3_with_torch_s_optimizers_names_the_cure():
    model = tied("cpu")
    with pytest.raises(ValueError, match="share memory; tie weights by using one Parameter"):
        MixedPrecision(model, AdamW(model.parameters()), "O3")
    assert is_tied(model) and model[0].weight.dtype == torch.float32


def test_ties_outlast_lifting_and_casting_again(backend):
    model, policy = tied(backend.device), Policy.of_level("O2", torch.float16)
    before = model[0].weight.clone()
    Policy.remove(model, policy.apply(model))
    assert is_tied(model) and torch.equal(model[0].weight, before)
    policy.cast(model)
    assert is_tied(model) and model[0].weight.dtype == torch.float16


@pytest.mark.parametrize(("level", "kept"), [("O0", ()), ("O1", ()), ("O2", "1")])
def test_widening_keeps_ties(backend, level, kept):
    model = tied(backend.device, torch.bfloat16)
    Policy.of_level(level, torch.float16, keep_fp32=kept).apply(model)
    assert is_tied(model) and model[0].weight.dtype == torch.float32


def test_a_weight_that_is_tied_to_a_batch_norm_s_stays_fp32_and_runs():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[1].bias.data = model[0].bias.data
    Policy.of_level("O2", torch.float16).apply(model)
    assert model[1].bias.data_ptr() == model[0].bias.data_ptr()
    assert model(torch.randn(3, 4)).dtype == torch.float16


def test_only_the_tied_part_of_a_large_storage_is_cast():
    flat = torch.randn(1000)
    model = nn.ParameterList([nn.Parameter(flat[10:20]), nn.Parameter(flat[15:30:2])])
    Policy.of_level("O2", torch.float16).cast(model)
    assert torch.equal(model[0], flat[10:20].half()) and torch.equal(model[1], flat[15:30:2].half())
    assert model[1].data_ptr() == model[0][5:].data_ptr()
    assert model[0].untyped_storage().nbytes() == 40
