"""Masters and gradients that a user changes by hand."""

import copy
import io

import pytest
import torch
from torch import nn

from halfstep.optimizers import FusedAdam
from tests.amp.models import ADAMS, Net, Run
from tests.optimizers.reference import assert_identical


def assign_data(tensor):
    tensor.data = tensor.data.clamp(-0.1, 0.1)


def assign_items(tensor):
    tensor[tensor > 0.1] = 0.3


def scale_a_view(tensor):
    tensor.detach().view(-1).chunk(2)[0][1:] *= 0.5


EDITS = {
    "clamp_": lambda tensor: tensor.clamp_(-0.1, 0.1),
    "data": lambda tensor: tensor.data.clamp_(-0.1, 0.1),
    "out": lambda tensor: torch.clamp(tensor, -0.1, 0.1, out=tensor),
    "foreach": lambda tensor: torch._foreach_mul_([tensor], 0.5),
    "init": lambda tensor: nn.init.constant_(tensor, 0.3),
    "inplace": lambda tensor: nn.functional.relu(tensor, inplace=True),
    "transposed": lambda tensor: tensor.t()[0].zero_(),
    "data=": assign_data,
    "items": assign_items,
    "view": scale_a_view,
}


@pytest.mark.extended
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("through", ["master_params", "a list from the start", "groups"])
def test_an_edit_of_a_master_is_kept_and_the_model_has_it(backend, kind, level, edit, through):
    if through == "groups" and kind is FusedAdam:
        level = "O3"  # its groups hold the 16-bit weights, so there are no more digits to compare
    run, twin = (Run(backend.device, level, kind) for _ in range(2))
    tensors = list(run.mp.master_params()) if through == "a list from the start" else None
    for each in (run, twin):
        each.train([0]).model.last.weight.data[0] = 0.0625  # this edit must survive the other
    if through == "master_params":
        tensors = list(run.mp.master_params())
    with torch.no_grad():
        for tensor in tensors or run.optimizer.param_groups[0]["params"]:
            EDITS[edit](tensor)
        with twin.mp.fp32_model():
            for param in twin.model.parameters():
                EDITS[edit](param)
    assert torch.equal(run.loss(1), twin.loss(1))
    assert_identical(run.train([1]).state(), twin.train([1]).state())


@pytest.mark.parametrize("kind", ADAMS)
def test_reading_masters_disturbs_nothing_and_copies_are_ordinary(backend, kind):
    run = Run(backend.device, "O2", kind).train([0])
    loss, masters = run.loss(1), list(run.mp.master_params())
    sums = [torch.zeros_like(master).add_(master.detach()) for master in masters]
    torch.save([masters, [m.detach() for m in masters], run.mp.state_dict()], saved := io.BytesIO())
    saved.seek(0)
    for copies in (sums, copy.deepcopy(masters), *torch.load(saved, weights_only=True)[:2]):
        assert {type(tensor) for tensor in copies} == {torch.Tensor}
        assert_identical(copies, list(run.mp.fp32_state_dict().values()))
    run.mp.backward(loss)  # autograd would refuse if a weight had been written


@pytest.mark.parametrize("kind", ADAMS)
def test_masters_stay_watched_in_a_copy_of_the_run(kind):
    run = copy.deepcopy(Run("cpu", "O2", kind).train([0]))
    run.optimizer.param_groups[0]["params"][0].data.fill_(0.5)
    assert run.model.first.weight.eq(0.5).all()


def test_an_edit_in_a_hook_of_the_step_is_kept(backend):
    def clamp(optimizer, *_):
        for tensor in optimizer.param_groups[0]["params"]:
            tensor.data.clamp_(-0.125, 0.125)

    run = Run(backend.device, "O2", torch.optim.AdamW)
    run.optimizer.register_step_post_hook(clamp)
    assert max(param.abs().max() for param in run.train([0]).model.parameters()) == 0.125


def halve_gradients(params):
    for param in params:
        param.grad = param.grad / 2


def replace_gradients(params):
    for param in params:
        param.grad = torch.full_like(param, 0.25)


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize(
    "change",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 1e-3),
        lambda params: nn.utils.clip_grad_value_(params, 1e-3),
        replace_gradients,
        halve_gradients,
    ],
    ids=["norm", "value", "replace", "halve"],
)
def test_after_unscaling_the_model_has_the_true_gradients(backend, kind, level, change):
    runs = [Run(backend.device, level, kind) for _ in range(2)]
    results = []
    for run, params in zip(runs, (Net.parameters, None), strict=True):
        run.mp.backward(run.loss(0))
        run.mp.unscale_()
        returned = change(list(params(run.model) if params else run.mp.master_params()))
        results.append([returned, run.mp.step().grad_norm, run.train([1]).state()])
    assert_identical(*results)
    assert {type(param) for param in runs[0].model.parameters()} == {nn.Parameter}
    unchanged = Run(backend.device, level, kind)
    unchanged.mp.backward(unchanged.loss(0))
    assert abs(results[0][1] / unchanged.mp.step().grad_norm - 1) > 0.1


@pytest.mark.parametrize("kind", ADAMS)
def test_freezing_through_the_groups_freezes_the_weight(kind):
    run = Run("cpu", "O2", kind)
    weight, bias, *others = run.optimizer.param_groups[0]["params"]
    weight.requires_grad = False
    assert bias.requires_grad_(False) is bias
    run.model.last.bias.requires_grad_(False)
    assert [tensor.requires_grad for tensor in (weight, *others)] == [False, *[True] * 3, False]
    before = run.state()["model"]
    assert torch.equal(run.train([0]).model.first.weight, before["first.weight"])
    weight.requires_grad = True
    assert not torch.equal(run.train([1]).model.first.weight, before["first.weight"])
    assert torch.equal(run.model.first.bias, before["first.bias"])
