"""After scale_loss, code that uses the model's own gradients is right, or is refused."""

import copy

import pytest
import torch
from torch import nn

from apex import amp
from tests.amp.test_true_gradients import EDITS, assert_near

levels = pytest.mark.parametrize("level", ["O1", "O2"])


class Pair:
    """A Linear under apex.amp, and its twin in plain fp32."""

    def __init__(self, device, level):
        self.model = nn.Linear(8, 4).half().float().to(device)
        self.twin = copy.deepcopy(self.model)
        self.start = self.twin.weight.detach().clone()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        amp.initialize(self.model, self.optimizer, opt_level=level, loss_scale=1024.0, verbosity=0)
        self.input = torch.randn(16, 8).to(device)

    def loss(self, model, shift=0):
        return model(self.input + shift).square().mean()

    def backward(self):
        with amp.scale_loss(self.loss(self.model), self.optimizer) as scaled:
            scaled.backward()
        self.loss(self.twin).backward()

    def plain_backward(self):
        for model in (self.model, self.twin):
            self.loss(model, 1).backward()

    def assert_same_step(self):
        self.optimizer.step()
        torch.optim.SGD(self.twin.parameters(), lr=0.1).step()
        weight = next(amp.master_params(self.optimizer)).detach()
        assert_near(weight - self.start, self.twin.weight.detach() - self.start)


@levels
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_edit_does_what_it_does_in_fp32(backend, level, edit, set_to_none):
    pair = Pair(backend.device, level)
    for _ in range(2):
        for _ in range(2):
            pair.backward()
            actual, expected = edit(pair.model), edit(pair.twin)
            if expected is not None:
                assert_near(actual, expected)
        pair.assert_same_step()
        for model in (pair.model, pair.twin):
            model.zero_grad(set_to_none)


@levels
def test_a_plain_backward_before_scale_loss_or_in_its_place_counts(backend, level):
    pair = Pair(backend.device, level)
    pair.plain_backward()
    pair.backward()
    pair.assert_same_step()
    for model in (pair.model, pair.twin):
        model.zero_grad()
    pair.plain_backward()
    pair.assert_same_step()


@levels
def test_a_plain_backward_after_scale_loss_counts_or_is_refused(backend, level):
    pair = Pair(backend.device, level)
    pair.backward()
    pair.plain_backward()
    if level == "O1":
        pair.assert_same_step()
    else:
        with pytest.raises(RuntimeError, match="a plain backward"):
            pair.optimizer.step()
        assert pair.model.weight.float().equal(pair.start)


@levels
def test_another_optimizer_s_weights_are_true_and_inputs_stay_scaled(backend, level):
    pair = Pair(backend.device, level)
    gain = nn.Parameter(torch.ones(4, device=backend.device))
    shift = torch.zeros(8, device=backend.device, requires_grad=True)
    with amp.scale_loss((pair.model(pair.input + shift) * gain).mean(), pair.optimizer) as scaled:
        scaled.backward()
    loss = (pair.twin(pair.input + shift) * gain).mean()
    expected = torch.autograd.grad(loss, (gain, shift))
    assert_near(gain.grad, expected[0])
    assert_near(shift.grad, 1024 * expected[1])  # which scripts written for Apex divide themselves


@levels
@pytest.mark.parametrize("new", [lambda weight: None, torch.zeros_like])
def test_a_gradient_that_is_cleared_or_replaced_unread_is_not_applied(backend, level, new):
    pair = Pair(backend.device, level)
    pair.backward()
    pair.model.weight.grad = new(pair.model.weight)
    pair.optimizer.step()
    assert next(amp.master_params(pair.optimizer)).equal(pair.start)


@levels
def test_another_optimizer_s_pass_adds_to_a_gradient_that_waits(backend, level):
    models = [nn.Linear(8, 8).half().float().to(backend.device) for _ in range(2)]
    twins, input = copy.deepcopy(models), backend.randn(16, 8)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1.0) for model in models]
    amp.initialize(models, optimizers, opt_level=level, loss_scale=128.0, verbosity=0)
    for count, optimizer in enumerate(optimizers, 1):
        with amp.scale_loss(
            sum(m(input).square().mean() for m in models[:count]), optimizer
        ) as loss:
            loss.backward()
        sum(twin(input).square().mean() for twin in twins[:count]).backward()
    for optimizer, twin in zip(optimizers, twins, strict=True):
        optimizer.step()
        assert_near(twin.weight.detach() - next(amp.master_params(optimizer)), twin.weight.grad)
