"""The recipe for Accelerate in docs/trainers.md, against Accelerate's usual loop in fp32."""

import os

import pytest
import torch
from torch import nn

from halfstep.amp import LossScaler, MixedPrecision
from halfstep.optimizers import FusedAdam
from tests.amp.models import Net
from tests.integrations.compare import assert_moved_alike, weights
from tests.optimizers.reference import assert_identical
from tests.support.ranks import run_ranks

accelerate = pytest.importorskip("accelerate")

INPUTS = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
ADAM = {"lr": 0.02, "eps": 0.03, "weight_decay": 0.2}


def start(device, kind, seed=0):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    on_cpu = torch.device(device).type == "cpu"
    accelerator = accelerate.Accelerator(
        cpu=on_cpu, mixed_precision="no", gradient_accumulation_steps=2
    )
    torch.manual_seed(seed)
    model = Net().to(accelerator.device)
    optimizer = kind(model.parameters(), **ADAM)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator, model, optimizer, scheduler, torch.utils.data.DataLoader(INPUTS, 2)


def loss_of(model, batch):
    return model(batch, labels=batch[:, :3] * batch[:, 3:])


def stock(device):
    accelerator, model, optimizer, scheduler, loader = start(device, torch.optim.AdamW)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return weights(accelerator.unwrap_model(model))


def recipe(device, folder, resumes=False):
    accelerator, model, optimizer, scheduler, loader = start(device, FusedAdam, seed=int(resumes))
    scaler = LossScaler(64.0, growth_interval=4)
    mp = MixedPrecision(model, optimizer, "O2", loss_scale=scaler, max_grad_norm=0.3)
    model, loader = accelerator.prepare(model, loader)
    accelerator.register_for_checkpointing(mp, scheduler)
    if resumes:
        accelerator.load_state(folder)
    for epoch in range(int(resumes), 2):
        for batch in loader:
            with accelerator.accumulate(model):
                mp.backward(loss_of(model, batch) / accelerator.gradient_accumulation_steps)
                if accelerator.sync_gradients:
                    mp.step(), scheduler.step()
        if epoch == 0:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    mp.release()
    return weights(accelerator.unwrap_model(model)), scaler.state_dict()


def compare(backend, folder):
    whole = recipe(backend.device, folder)
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")
    assert_moved_alike(whole[0], stock(backend.device), weights_at_start(), torch.float16)
    assert_identical(recipe(backend.device, folder, resumes=True), whole)
    return whole


def weights_at_start():
    torch.manual_seed(0)
    return weights(Net())


def test_the_recipe_follows_the_stock_loop_and_resumes(backend, tmp_path):
    compare(backend, tmp_path)


def on_a_rank(backend, folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    result = compare(backend, folder)
    assert accelerate.PartialState().num_processes == 2
    return result


@pytest.mark.extended
def test_the_recipe_on_two_ranks(tmp_path):
    assert_identical(*run_ranks(2, "torch", on_a_rank, tmp_path))


@pytest.mark.parametrize("kind", [FusedAdam, torch.optim.AdamW])
def test_the_usual_loop_on_a_wrapped_model_is_refused(backend, kind):
    accelerator, model, optimizer, _, loader = start(backend.device, kind)
    MixedPrecision(model, optimizer, "O2")
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.backward(loss_of(model, next(iter(loader))))
    with pytest.raises(RuntimeError, match=r"mp\.backward.*mp\.step"):
        optimizer.step()
