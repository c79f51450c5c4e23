"""Compact state as float64, written from the documented format without any of halfstep."""

import torch
from torch import nn

from halfstep.optimizers import FusedAdam
from tests.optimizers.reference import adam_step, give_gradients, wide
from tests.support.compare import FP32_ERROR

HALVES = [torch.float16, torch.bfloat16]
SIZE = 4096  # the fewest elements that are kept compact
KERNEL = "optimizers/compact_adam"


def place_of(values, dtype):
    """The distance between neighbouring 16-bit values around these."""
    info = torch.finfo(dtype)
    exponent = values.abs().clamp(min=info.smallest_normal).log2().floor()
    return 2**exponent * info.eps


def exact(param, state):
    weight = wide(param)
    if "remainder" not in state:
        return weight
    steps = state["remainder"].cpu().view(torch.int8).double()
    # Just under a power of two, the places are half as wide.
    side = weight * (1 + steps.sign() * 2**-20)
    offset = weight.sign() * steps / 256 * place_of(side, param.dtype)
    return torch.where(weight.isfinite(), weight + offset, weight)


def moments(state):
    """Both moments, and the distance between neighbouring codes of each."""
    words = state["moments"].cpu().long()
    scales = state["moment_scales"].cpu().flatten().repeat_interleave(64)[: words.numel()]
    scales = scales.view(words.shape)

    def as_float(bits):
        return bits.int().view(torch.float32).double()

    base, shift = scales >> 32 & 0x7FFFF, 23 - (scales >> 51 & 15)
    code, floor = words & 511, scales >> 32 & 0x7F800000
    bits = torch.where(code == 0, floor, (base + code) << shift)
    step = as_float(scales) * as_float((bits >> 1) + 0x1FC00000)
    second = as_float(bits)
    return ((words >> 9) * step, step), (second, as_float(bits + (1 << shift)) - second)


def under_way(backend, params, **options):
    """A compact optimizer that has taken a few steps, with the next gradients in place."""
    optimizer = FusedAdam(params, **{"lr": 0.05, "weight_decay": 0.1, **options}, compact=True)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    given = [param.grad for param in params]
    for _ in range(2):
        give_gradients(backend, params)
        optimizer.step()
    give_gradients(backend, params)
    for param, grad in zip(params, given, strict=True):
        param.grad = param.grad if grad is None else grad
    return optimizer


def parameter(backend, *shape, dtype=torch.float16):
    return nn.Parameter(backend.randn(*shape or [SIZE], dtype=dtype))


def check_step(optimizer, step=None, divisor=1.0):
    """Take a step. Each weight and moment must be float64's, rounded up or down to its storage."""
    expected = {}
    for group in optimizer.param_groups:
        for param in group["params"]:
            state = optimizer.state[param]
            (first, _), (second, _) = moments(state)
            before = {"step": state["step"], "exp_avg": first, "exp_avg_sq": second}
            results = adam_step(exact(param, state), wide(param.grad) / divisor, before, group)
            floor = (1 - group["betas"][1]) * (group["eps"] / 256) ** 2
            expected[param] = results, floor, param.grad, param.grad.clone()

    (step or optimizer.step)()

    for param, (results, floor, *grads) in expected.items():
        state = optimizer.state[param]
        assert torch.equal(*grads) and state["step"].item() == results["step"][0]
        (first, first_step), (second, second_step) = moments(state)
        weight, terms = results["weight"]
        spacing = place_of(weight, param.dtype) / (256 if "remainder" in state else 2)
        if param.dtype == torch.float16:  # zero has no remainder
            spacing = spacing.where(weight.abs() > 2**-25, 2**-25)
        _assert_within(exact(param, state), weight, spacing + FP32_ERROR * terms)
        _assert_within(second, results["exp_avg_sq"][0], second_step * 1.01 + floor)
        # The first moment keeps its ratio to the second's root, and so shares that one's rounding.
        mean, terms = results["exp_avg"]
        shared = mean.abs() * (second_step / second).nan_to_num(0, 0, 0)
        _assert_within(first, mean, first_step * 1.01 + shared + FP32_ERROR * terms)


def _assert_within(actual, expected, bound):
    good = (actual - expected).abs() <= bound
    assert good.all(), f"{(~good).sum()} are off: {actual[~good][:3]} for {expected[~good][:3]}"
