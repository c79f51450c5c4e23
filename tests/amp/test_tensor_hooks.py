"""A tensor's hook sees the true gradient under a loss scale, and may start a pass of its own."""

import functools
import math

import pytest
import torch
from torch import nn

from halfstep.optimizers import FusedSGD
from tests.amp.test_true_gradients import Pair


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("place", ["weight", "output", "inside forward"])
@pytest.mark.parametrize("hook", [lambda grad: grad.clamp(-0.01, 0.01), lambda grad: grad + 0.01])
def test_a_tensor_s_hook_works_on_the_true_gradient(backend, level, place, hook):
    class Hooked(nn.Linear):
        def forward(self, input):
            hidden = super().forward(input)
            if place == "inside forward":
                hidden.register_hook(hook)
            return hidden * 2

    pair = Pair(backend.device, level, FusedSGD, layer=Hooked)
    for model, backward in ((pair.model, pair.mp.backward), (pair.twin, torch.Tensor.backward)):
        if place == "weight":
            model.weight.register_hook(hook)
        for _ in range(2):
            output = model(pair.input)
            if place == "output":
                output.register_hook(hook)
            backward(output.float().square().mean())
    pair.assert_same_step()


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("call", ["method", "function", "with a gradient"])
def test_a_hook_may_run_the_model_again_as_a_gradient_cache_does(backend, level, call):
    pair = Pair(backend.device, level, FusedSGD)

    def again(model, grad):
        with torch.enable_grad():
            loss = pair.loss(model)
            if call == "with a gradient":
                torch.autograd.backward(loss, grad)
            else:
                (torch.Tensor if call == "method" else torch.autograd).backward(loss * grad)

    for model, backward in ((pair.model, pair.mp.backward), (pair.twin, torch.Tensor.backward)):
        for _ in range(2):
            loss = pair.loss(model).detach().requires_grad_()
            loss.register_hook(functools.partial(again, model))
            backward(loss / 2)
    pair.assert_same_step()


def test_a_hook_may_not_add_true_gradients_to_scaled_ones(backend):
    pair = Pair(backend.device, "O1", FusedSGD)

    def again(grad):
        with torch.enable_grad():
            (own,) = torch.autograd.grad(pair.loss(pair.model), pair.model.bias, grad)
        pair.model.bias.grad = own

    (loss := pair.loss(pair.model).detach().requires_grad_()).register_hook(again)
    with pytest.raises(RuntimeError, match=r"Call backward\(\) in the hook"):
        pair.mp.backward(loss)
    assert pair.model.bias.grad is None


def test_a_hook_that_clamps_does_not_hide_an_overflow(backend):
    pair = Pair(backend.device, "O1", FusedSGD)
    pair.model.bias.register_hook(lambda grad: grad.clamp(-1, 1))
    pair.mp.backward(pair.model.bias.sum() * math.inf)
    assert pair.mp.step().skipped
