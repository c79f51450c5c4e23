"""The norms on queries and keys: called, bound, and in float64."""

import torch
from torch import float32, float64

from halfstep.models.layers.head_norms import HeadNorms
from halfstep.models.layers.norm import Norm
from tests.support.compare import assert_close
from tests.support.layouts import leaves

HEADS, KV_HEADS = 6, 2
EPS = 1e-6, 0.3


def norms_of(query, key, adds_one=False):
    pairs = zip((query, key), EPS, strict=True)
    norms = (Norm(weight, None, eps, centered=False, adds_one=adds_one) for weight, eps in pairs)
    return HeadNorms(*norms, HEADS, KV_HEADS)


def case_of(backend, rows, size, dtype, weight_dtypes=(float32, float32)):
    """qkv and the two weights, and then a gradient."""
    qkv, grad = backend.randn(2, rows, (HEADS + 2 * KV_HEADS) * size, dtype=dtype)
    return [qkv.clone(), *(backend.randn(size, dtype=each) for each in weight_dtypes)], grad.clone()


def exact_passes(inputs, grad, adds_one=False):
    qkv, *weights = exact = leaves(*inputs, dtype=float64)
    *sides, values = qkv.unflatten(1, (-1, len(weights[0]))).split([HEADS, KV_HEADS, KV_HEADS], 1)
    normed = [
        side / (side.square().mean(-1, keepdim=True) + eps).sqrt() * (weight + adds_one)
        for side, weight, eps in zip(sides, weights, EPS, strict=True)
    ]
    output = torch.cat([*normed, values], 1).flatten(1)
    return output.detach(), *torch.autograd.grad(output, exact, grad.cpu().double())


def called(inputs, grad, adds_one=False):
    qkv, *weights = tensors = leaves(*inputs)
    output = norms_of(*weights, adds_one)(qkv)
    return output, *torch.autograd.grad(output, tensors, grad)


def bound_passes(inputs, grad, adds_one=False, wanted=(True, True)):
    norms = norms_of(*inputs[1:], adds_one)
    bound, factors = norms.bind(inputs[0][:0]), [norm.factors for norm in norms[:2]]
    output, saved = bound.forward(qkv := inputs[0].clone(), factors)
    result = output.clone()
    qkv.zero_()  # as a mixer may
    first, again = (bound.backward(saved, factors, grad.clone(), wanted) for _ in range(2))
    assert all(a is b or torch.equal(a, b) for a, b in zip(first, again, strict=True))
    assert sum(each.nbytes for each in saved) == qkv.nbytes * 8 // 10  # the queries and the keys
    return result, *first


def assert_all_close(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs)
