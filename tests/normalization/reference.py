"""The norms in float64, and the one check that every case goes through."""

import math

import torch

from halfstep.core import dropout
from halfstep.normalization import dropout_add_layer_norm, layer_norm, rms_norm
from tests.support.compare import assert_close
from tests.support.layouts import leaves


def mask_for(device, shape, width, p, seed):
    """The mask that the op draws after `torch.manual_seed(seed)`, by the documented rule."""
    torch.manual_seed(seed)
    key = dropout.draw_seed(device).cpu()
    return dropout.kept(key, p, slice(0, math.prod(shape) // width), width).reshape(shape)


def check_norm(
    backend, input, weight, bias, *, residual=None, p=0.0, rms=False, eps=1e-5, dims=1, grad=None
):
    """Run forward and backward, and compare every element of every result with float64."""
    shape, axes = input.shape[-dims:], tuple(range(-dims, 0))
    given = [t for t in (input, residual, weight, bias, grad) if t is not None]
    before = [t.clone() for t in given]
    factor = 1.0
    if p:
        p_used = min(round(p * 2**16), 2**16 - 1) / 2**16  # as documented
        mask = mask_for(input.device, input.shape, shape.numel(), p, seed=7)
        factor = mask.double() / (1 - p_used)

    x, r, w, b = actual = leaves(input, residual, weight, bias)
    torch.manual_seed(7)
    if rms:
        output = rms_norm(x, shape, w, eps)
    elif r is None:
        output = layer_norm(x, shape, w, b, eps)
    else:
        output = dropout_add_layer_norm(x, r, shape, w, b, eps, p=p)
    assert output.dtype == torch.promote_types(x.dtype, (x if r is None else r).dtype)
    grad = backend.randn(*input.shape, dtype=output.dtype) if grad is None else grad
    output.backward(grad)

    x, r, w, b = exact = leaves(input, residual, weight, bias, dtype=torch.float64)
    source = x * factor + (0 if r is None else r)
    deviation = source if rms else source - source.mean(axes, keepdim=True)
    rstd = (deviation.square().mean(axes, keepdim=True) + eps).rsqrt()
    scale = torch.ones(shape, dtype=torch.float64) if w is None else w
    expected = deviation * rstd * scale + (0 if b is None else b)
    grad = grad.cpu().double()
    expected.backward(grad)

    # What fp32's error is relative to: the size of a row's values, in deviations.
    summands = (x * factor).abs() + (0 if r is None else r.abs())
    size = summands.amax(axes, keepdim=True) * rstd + 1
    assert_close(output, expected, terms=size * scale.abs() + (0 if b is None else b.abs()))
    row_terms = size * rstd * (grad * scale).abs().amax(axes, keepdim=True)
    column_terms = (grad.abs() * size).reshape(-1, *shape).sum(0)
    terms = [row_terms / (1 - p), row_terms, column_terms, grad.abs().reshape(-1, *shape).sum(0)]
    for ours, theirs, bound in zip(actual, exact, terms, strict=True):
        if ours is not None:
            assert_close(ours.grad, theirs.grad, terms=bound)
    assert all(map(torch.equal, given, before))
    backend.assert_ran("normalization/forward", "normalization/backward")
    if weight is not None or bias is not None:
        backend.assert_ran("normalization/weight_grad")
