import io
import math
from unittest import mock

import pytest
import torch
from torch import nn

from apex import fp16_utils, optimizers
from apex.amp import scaler
from apex.contrib import optimizers as contrib
from tests.apex import reference
from tests.apex.models import Linear, gradient
from tests.support.compare import assert_close

WRAPPERS = {
    "flat": optimizers.FP16_Optimizer,
    "nested": contrib.FP16_Optimizer,
    "general": fp16_utils.FP16_Optimizer,
}
ADAM = {"lr": 0.1, "bias_correction": False, "weight_decay": 0.1}
GROUP = {**ADAM, "betas": (0.9, 0.999), "eps": 1e-8, "max_grad_norm": 1.0}
each_wrapper = pytest.mark.parametrize("layout", WRAPPERS)


class Run:
    """pytorch-pretrained-bert's recipe, on a group of two weights and a group of one."""

    def __init__(self, layout, device="cpu", **options):
        self.device, self.parts = (
            device,
            nn.ModuleList(Linear() for _ in range(3)).half().to(device),
        )
        self.weights = list(self.parts.parameters())
        groups = [{"params": self.weights[:2]}, {"params": self.weights[2:]}]
        adam = optimizers.FusedAdam(groups, **ADAM, max_grad_norm=1.0)
        self.optimizer = WRAPPERS[layout](adam, **options or {"dynamic_loss_scale": True})
        self.models = [reference.Adam2019(weight, **ADAM) for weight in self.weights]

    def masters(self):
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    def step(self, grads=None, overflows=False):
        grads = [gradient(self.device) for _ in self.parts] if grads is None else grads
        loss = sum(part(grad) for part, grad in zip(self.parts, grads, strict=True))
        for _ in range(2):
            self.optimizer.backward(loss * (math.inf if overflows else 0.5), retain_graph=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if not overflows:
            clipped = reference.clipped(grads[:2], 1, 1e-6) + reference.clipped(grads[2:], 1, 1e-6)
            for model, grad in zip(self.models, clipped, strict=True):
                model.step(grad)

    def check(self):
        for model, master, weight in zip(self.models, self.masters(), self.weights, strict=True):
            model.check(master, self.optimizer.state[master])
            assert torch.equal(weight, master.half())


@each_wrapper
@pytest.mark.parametrize("options", [{}, {"static_loss_scale": 64}], ids=["dynamic", "static"])
def test_a_run_with_an_overflow_follows_float64(backend, layout, options):
    run = Run(layout, backend.device, **options)
    for step in range(4):
        for target in run.optimizer.param_groups:
            target["lr"] = 0.1 / (step + 1)
        for model in run.models:
            model.lr = 0.1 / (step + 1)
        run.step(overflows=step == 1)
        assert run.optimizer.overflow == (step == 1)
    run.check()
    # The general one moves its scale at each backward pass, and the others at each step.
    assert run.optimizer.loss_scale == (64 if options else 2**14 if layout == "general" else 2**15)
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@pytest.mark.parametrize(("layout", "decays"), [("flat", True), ("nested", False)])
def test_a_missing_gradient_is_zero_only_in_a_flat_group(layout, decays):
    run = Run(layout)
    before = reference.exact(run.weights[1])
    run.optimizer.backward(run.parts[0](gradient()))
    run.optimizer.step()
    assert_close(run.masters()[1], before * (0.99 if decays else 1))


@pytest.mark.parametrize("layout", ["flat", "nested"])
def test_the_scale_has_a_window_of_1000_and_a_floor_of_1(layout):
    run = Run(layout)
    saved = run.optimizer.state_dict()
    assert (saved["cur_scale"], saved["scale_window"], saved["scale_factor"]) == (2**16, 1000, 2)
    run.optimizer.load_state_dict(
        saved | {"cur_scale": 2, "cur_iter": 1009, "last_overflow_iter": 10}
    )
    seen = []
    for overflows in (False, False, True, True, True):
        run.step(overflows=overflows)
        seen.append(run.optimizer.cur_scale)
    assert seen == [2, 4, 2, 1, 1]
    assert (run.optimizer.cur_iter, run.optimizer.last_overflow_iter) == (1014, 1013)


def apex_checkpoint(layout, masters, ms, vs):
    """A file as Apex wrote it, after 5 steps at a scale of 512."""

    def flat(tensors):
        return [torch.cat(tensors[:2]), tensors[2]]

    keys = [[9001], [9003]] if layout == "flat" else [[9001, 9002], [9003]]
    moments = zip(flat(ms), flat(vs), strict=True) if layout == "flat" else zip(ms, vs, strict=True)
    states = [{"step": 5, "exp_avg": m, "exp_avg_sq": v} for m, v in moments]
    inner = {
        "state": dict(zip([*keys[0], *keys[1]], states, strict=True)),
        "param_groups": [GROUP | {"params": group} for group in keys],
    }
    nested = [masters[:2], masters[2:]]
    counters = {"cur_scale": 512, "cur_iter": 5, "last_overflow_iter": -1}
    counters |= {"scale_factor": 2, "scale_window": 1000}

    apex_scaler = type("LossScaler", (), {"__module__": "apex.amp.scaler"})()
    vars(apex_scaler).update(dynamic=True, _loss_scale=512.0, _unskipped=5, _scale_seq_len=2000)
    vars(apex_scaler).update(_max_loss_scale=2.0**24, _min_loss_scale=None, _has_overflow=False)
    apex_scaler._overflow_buf = torch.zeros(1, dtype=torch.int32)
    general = {"loss_scaler": apex_scaler, "overflow": False, "first_closure_call_this_step": True}

    saved = {"dynamic_loss_scale": True, "optimizer_state_dict": inner} | {
        "flat": counters | {"fp32_groups_flat": flat(masters)},
        "nested": counters | {"fp32_groups": nested},
        "general": general | {"fp32_from_fp16": nested},
    }[layout]
    file = io.BytesIO()
    with mock.patch.object(scaler, "LossScaler", type(apex_scaler)):
        torch.save(saved, file)
    return io.BytesIO(file.getvalue())


@each_wrapper
def test_a_checkpoint_of_apex_continues(backend, layout):
    masters, ms, vs = (
        list(torch.randn(3, 40)),
        list(torch.randn(3, 40) / 9),
        list(torch.rand(3, 40)),
    )
    saved = torch.load(apex_checkpoint(layout, masters, ms, vs))
    run = Run(layout, backend.device)
    run.parts.load_state_dict({f"{index}.weight": w.half() for index, w in enumerate(masters)})
    run.optimizer.load_state_dict(saved)

    ours = run.optimizer.state_dict()
    assert ours.keys() == saved.keys()
    (key,) = (key for key in saved if key.startswith("fp32"))
    torch.testing.assert_close(ours[key], saved[key], rtol=0, atol=0, check_device=False)
    states = [list(each["optimizer_state_dict"]["state"].values()) for each in (ours, saved)]
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)

    for model, *values in zip(run.models, masters, ms, vs, strict=True):
        model.p, model.m, model.v = map(reference.exact, values)
    run.step()
    run.check()
    assert run.optimizer.loss_scale == 512
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


@each_wrapper
@pytest.mark.parametrize("options", [{}, {"static_loss_scale": 64}], ids=["dynamic", "static"])
def test_a_run_resumes_bit_for_bit(layout, options):
    run, resumed, file = Run(layout, **options), Run(layout), io.BytesIO()
    run.step(overflows=True)
    run.step()
    torch.save(run.optimizer.state_dict(), file)
    resumed.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    resumed.parts.load_state_dict(run.parts.state_dict())
    grads = [gradient() for _ in range(3)]
    run.step(grads)
    resumed.step(grads)
    assert all(map(torch.equal, resumed.masters(), run.masters()))
    assert resumed.optimizer.loss_scale == run.optimizer.loss_scale
    assert resumed.optimizer.dynamic_loss_scale == (not options)


@each_wrapper
def test_a_checkpoint_that_does_not_fit_changes_nothing(layout):
    tensors = [torch.ones(40), torch.ones(40), torch.ones(41)]
    run = Run(layout)
    with pytest.raises(ValueError, match=r"shape \(41,\)"):
        run.optimizer.load_state_dict(torch.load(apex_checkpoint(layout, *[tensors] * 3)))
    with pytest.raises(ValueError, match="lacks"):
        run.optimizer.load_state_dict({})
    assert run.optimizer.loss_scale == 2**16
    run.step()
    run.check()


def general(kind=torch.optim.SGD, **options):
    model = Linear().half()
    inner = kind(model.parameters(), lr=0.125)
    return model, fp16_utils.FP16_Optimizer(inner, dynamic_loss_scale=True, **options)


def test_update_and_clip_master_grads():
    (model, optimizer), grads = general(), [gradient(), gradient()]
    ((master,),) = optimizer.fp32_from_fp16_groups
    for grad in grads:
        optimizer.backward(model(grad), update_master_grads=False)
    assert master.grad is None
    optimizer.update_master_grads()
    assert torch.equal(master.grad, sum(grads))
    assert_close(optimizer.clip_master_grads(0.5), sum(grads).double().norm())
    assert_close(master.grad, reference.clipped([sum(grads)], 0.5, 1e-6)[0])

    optimizer.backward(model(grads[0]) * math.inf)
    assert optimizer.overflow and optimizer.clip_master_grads(0.5) == -1


def test_lbfgs_with_a_closure_that_overflows_at_first():
    model, optimizer = general(torch.optim.LBFGS, dynamic_loss_args={"init_scale": 2**20})

    def closure():
        optimizer.zero_grad()
        loss = (model.weight.float() - 3).square().sum()
        optimizer.backward(loss)
        return loss

    for _ in range(4):
        optimizer.step(closure)
    assert optimizer.loss_scale < 2**14 and not optimizer.overflow
    assert_close(model.weight, torch.full((40,), 3.0).double(), roundings=2)


def test_the_others_refuse_a_closure():
    with pytest.raises(ValueError, match="closure"):
        Run("flat").optimizer.step(lambda: 0)
