"""Adam in float64, and a check of one FusedAdam step against it."""

import copy
import io

import torch
from torch import nn

from halfstep.optimizers import FusedAdam
from tests.support.compare import assert_close


def wide(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def make_params(backend, shapes, dtype):
    """Random parameters with random gradients."""
    params = [nn.Parameter(backend.randn(*shape, dtype=dtype)) for shape in shapes]
    give_gradients(backend, params)
    return params


def give_gradients(backend, params):
    for param in params:
        param.grad = backend.randn(*param.shape, dtype=param.dtype)


def under_way(params, **options):
    """An optimizer with random moments, in which each parameter is at a different step."""
    optimizer = FusedAdam(params, **{"lr": 0.05, "weight_decay": 0.1, **options})
    for number, state in enumerate(optimizer.state.values()):
        state["step"].fill_(number % 7 * 3)
        state["exp_avg"].copy_(torch.randn(state["exp_avg"].shape))
        state["exp_avg_sq"].copy_(torch.rand(state["exp_avg"].shape) + 0.1)
    return optimizer


def adam_step(weight, grad, state, options):
    """The weight and the state after a step, each with the size of the terms behind it."""
    (beta1, beta2), lr, decay = options["betas"], float(options["lr"]), options["weight_decay"]
    step = float(state["step"]) + 1
    size = grad.abs()
    if not options["adam_w_mode"]:
        grad, size, decay = grad + decay * weight, size + decay * weight.abs(), 0.0
    exp_avg = beta1 * state["exp_avg"] + (1 - beta1) * grad
    exp_avg_sq = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad**2
    c1, c2 = (1 - beta**step if options["bias_correction"] else 1 for beta in (beta1, beta2))
    rate = lr / c1 / ((exp_avg_sq / c2).sqrt() + options["eps"])
    moved = state["exp_avg"].abs() + size
    return {
        "weight": (weight - rate * exp_avg - lr * decay * weight, weight.abs() + rate * moved),
        "exp_avg": (exp_avg, moved),
        "exp_avg_sq": (exp_avg_sq, state["exp_avg_sq"] + (1 - beta2) * size**2),
        "step": (torch.tensor(step, dtype=torch.float64), 0.0),
    }


def check_step(optimizer, step=None, divisor=1.0):
    """Take a step, and compare every weight, master and moment. Gradients must stay as they are."""
    expected, grads = {}, {}
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is None:
                continue
            state = {key: wide(value) for key, value in optimizer.state[param].items()}
            weight = wide(param)
            if "master" in state:
                is_current = state["master"].to(param.dtype).double() == weight
                weight = torch.where(is_current, state["master"], weight)
            grads[param] = param.grad, param.grad.clone()
            expected[param] = adam_step(weight, wide(param.grad) / divisor, state, group)
    assert expected

    (step or optimizer.step)()

    for param, results in expected.items():
        state = optimizer.state[param]
        actual = {**state, "weight": state.get("master", param)}
        for key, (value, terms) in results.items():
            assert_close(actual[key], value, terms=terms)
        assert torch.equal(param, actual["weight"].to(param.dtype))
        assert torch.equal(*grads[param])


def snapshot(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return copy.deepcopy({"params": [p.detach() for p in params], **optimizer.state_dict()})


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def assert_identical(actual, expected, path="state"):
    """Nested containers whose tensors have the same dtypes and values, on any device."""
    if isinstance(expected, torch.Tensor):
        same = {"rtol": 0, "atol": 0, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(actual, expected, **same, msg=lambda text: f"{path}: {text}")
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key, value in expected.items():
            assert_identical(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_identical(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, path
