"""Apex's FusedAdam takes the fused step, under halfstep's amp and under Apex's."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

from apex import amp
from apex.fp16_utils import FP16_Optimizer
from apex.optimizers import FusedAdam
from halfstep import optimizers
from halfstep.amp import LossScaler, MixedPrecision
from halfstep.core.optimizer_state.step_protocol import is_fused
from tests.amp.models import LEVELS, Run
from tests.apex import reference
from tests.apex.models import Linear, backward, gradient
from tests.optimizers.reference import assert_identical, through_a_file
from tests.support.backends import ON_CUDA_DEVICE
from tests.support.device_features import CudaFeatures

OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.2}


class OwnStep(FusedAdam):
    """As fairseq's subclass, it reads the gradients itself."""

    def step(self):
        self.largest = max(p.grad.abs().max() for p in self.param_groups[0]["params"])
        super().step()


class OwnLoad(FusedAdam):
    load_state_dict = torch.optim.Optimizer.load_state_dict


@pytest.mark.parametrize("level", LEVELS)
def test_under_mixed_precision_it_is_halfstep_s_step(backend, level):
    results = []
    for kind in (optimizers.FusedAdam, FusedAdam):
        backend.launches.clear()
        run = Run(backend.device, level, kind, max_grad_norm=0.5).train(range(4), overflow_at=1)
        results.append((run.mp.fp32_state_dict(), sorted(backend.launches)))
    assert_identical(*results)
    assert run.optimizer.param_groups[0]["step"] == 3
    assert type(run.optimizer.state_dict()["param_groups"][0]["step"]) is int
    backend.assert_ran("optimizers/adam")


@pytest.mark.parametrize("backend", ON_CUDA_DEVICE, indirect=True)
def test_under_mixed_precision_the_host_does_not_wait(backend):
    run = Run(backend.device, "O2", FusedAdam).train([0])
    for factor in (math.inf, 1):
        run.mp.backward(run.loss(1) * factor)
        with CudaFeatures().forbid_syncs():
            run.mp.step()
    assert run.optimizer.param_groups[0]["step"] == 2


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("capturable", [False, True])
def test_it_resumes_bit_for_bit(backend, stop, capturable):
    def kind(params, lr):
        return FusedAdam(params, lr, capturable=capturable)

    unbroken = Run(backend.device, "O2", kind).train(range(stop), overflow_at=1)
    resumed = Run(backend.device, "O2", kind, seed=1)
    assert "step" in resumed.state()["mp"]["optimizer"]["param_groups"][0]
    resumed.train([9]).load(through_a_file(unbroken.state()))
    assert_identical(*(run.train(range(stop, 5)).state() for run in (resumed, unbroken)))


def test_under_a_loss_scaler(backend):
    param, scaler = nn.Parameter(backend.randn(40)), LossScaler(64.0)
    optimizer, exact = FusedAdam([param], **OPTIONS), reference.Adam(param, **OPTIONS)
    for factor in (1, math.inf, 1):
        grad = gradient(backend.device)
        scaler.scale((param * grad).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if factor == 1:
            exact.step(grad)
    exact.check(param, optimizer.state[param])
    backend.assert_ran("optimizers/adam")


def test_a_subclass_with_its_own_step_gets_true_gradients():
    model = Linear()
    optimizer, grad = OwnStep(model.parameters()), gradient()
    mp = MixedPrecision(model, optimizer, "O2", loss_scale=64)
    mp.backward(model(grad))
    mp.step()
    assert optimizer.largest == grad.abs().max()


def test_under_apex_amp_one_kernel_takes_edits_and_writes_the_model(backend):
    model = Linear().to(backend.device)
    model, optimizer = amp.initialize(
        model, FusedAdam(model.parameters(), **OPTIONS), opt_level="O2"
    )
    model.weight.data[3] = 7.0
    exact = reference.Adam(copy.deepcopy(model.weight).float(), **OPTIONS)
    for _ in range(3):
        backward(model(grad := gradient(backend.device)), optimizer)
        optimizer.step()
        exact.step(grad)
    assert not any("refresh" in kernel for kernel in backend.launches)
    (master,) = amp.master_params(optimizer)
    exact.check(master, optimizer.state[master])
    assert torch.equal(model.weight, master.half())
    backend.assert_ran("optimizers/adam")


def test_under_apex_amp_a_hook_that_changes_the_masters_reaches_the_model():
    model = Linear()
    model, optimizer = amp.initialize(model, FusedAdam(model.parameters()), opt_level="O2")
    (master,) = amp.master_params(optimizer)
    optimizer.register_step_post_hook(lambda *_: master.data.clamp_(max=0.0))
    backward(model(gradient()), optimizer)
    optimizer.step()
    assert model.weight.max() == 0


def after_step(optimizer, action):
    original = optimizer.step

    @functools.wraps(original)
    def step():
        original()
        action()

    optimizer.step = step


def hook_after_step(optimizer, action):
    optimizer.register_step_post_hook(lambda *_: action())


@pytest.mark.parametrize("front", ["amp", "FP16_Optimizer"])
def test_a_wrapped_step_that_changes_the_masters_reaches_the_model(front):
    model = Linear() if front == "amp" else Linear().half()
    inner = FusedAdam(model.parameters())
    torch.optim.lr_scheduler.StepLR(inner, 1)
    after_step(inner, lambda: inner.param_groups[0]["params"][0].data.clamp_(max=0.0))
    if front == "amp":
        model, optimizer = amp.initialize(model, inner, opt_level="O2")
        backward(model(gradient()), optimizer)
    else:
        optimizer = FP16_Optimizer(inner)
        optimizer.backward(model(gradient().half()))
    optimizer.step()
    assert model.weight.max() == 0


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("watch", [after_step, hook_after_step])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_code_around_the_step_sees_true_gradients(backend, level, watch, steps_before):
    def largest_gradients(run):
        seen, tensors = [], run.optimizer.param_groups[0]["params"]
        watch(run.optimizer, lambda: seen.append(max(t.grad.abs().max() for t in tensors)))
        run.train(range(steps_before, 4))
        return torch.stack(seen), run.mp.fp32_state_dict()

    ours = Run(backend.device, level, FusedAdam).train(range(steps_before))
    theirs = Run(backend.device, level, OwnLoad)
    theirs.load(through_a_file(ours.state()))
    assert_identical(largest_gradients(ours), largest_gradients(theirs))


def test_a_scheduler_or_a_subclass_leaves_the_step_fused():
    class Renamed(FusedAdam):
        pass

    optimizer = Renamed(Linear().parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert is_fused(optimizer)
    assert is_fused(type("DefinedLater", (Renamed,), {})(Linear().parameters()))


def test_a_subclass_that_loads_with_torch_s_method_keeps_fp32_moments():
    run = Run("cpu", "O2", OwnLoad).train(range(2))
    saved = through_a_file(run.state())
    run.load(copy.deepcopy(saved))
    assert_identical(run.state(), saved)


def test_a_parameter_that_was_saved_without_state_can_be_resumed_twice():
    saved = Run("cpu", "O2", torch.optim.AdamW).state()
    run = Run("cpu", "O2", FusedAdam)
    saved["mp"]["optimizer"]["param_groups"][0]["bias_correction"] = True
    run.load(saved)
    again = Run("cpu", "O2", FusedAdam)
    again.load(through_a_file(run.state()))
    assert_identical(*(each.train(range(2)).state() for each in (run, again)))


@pytest.mark.parametrize("backend", ON_CUDA_DEVICE, indirect=True)
def test_a_capture_that_would_freeze_the_step_count_names_the_cure(backend):
    param = nn.Parameter(backend.randn(40))
    param.grad = backend.randn(40)
    optimizer = FusedAdam([param])
    optimizer.step()
    with (
        pytest.raises(RuntimeError, match="capturable=True"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()
