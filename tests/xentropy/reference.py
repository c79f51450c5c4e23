"""Cross-entropy in float64, and the one check that every case goes through."""

import torch
import torch.nn.functional as F

from halfstep.xentropy import cross_entropy
from tests.support.compare import assert_close
from tests.support.layouts import leaves


def targets(backend, shape, classes, ignored=0.0, ignore_index=-100):
    target = torch.randint(classes, shape)
    return target.masked_fill(torch.rand(shape) < ignored, ignore_index).to(backend.device)


def exact_loss(logits, target, weight=None, *, reduction="mean", **options):
    """`F.cross_entropy` in float64, except that a mean over no targets is 0."""
    if (target == options.get("ignore_index", -100)).all() and reduction == "mean":
        reduction = "sum"
    weight = None if weight is None else weight.cpu().double()
    return F.cross_entropy(logits, target.cpu().long(), weight, reduction=reduction, **options)


def check_cross_entropy(backend, logits, target, weight=None, *, grad=None, **options):
    """Run forward and backward, and compare every element of both results with float64."""
    given = [t for t in (logits, target, weight, grad) if t is not None]
    before = [t.clone() for t in given]
    (ours,), (exact,) = leaves(logits), leaves(logits, dtype=torch.float64)
    loss = cross_entropy(ours, target, weight, **options)
    expected = exact_loss(exact, target, weight, **options)
    assert loss.dtype == torch.float32
    grad = torch.rand(loss.shape).to(loss) * 100 + 1 if grad is None else grad
    loss.backward(grad)
    expected.backward(grad.cpu().double())

    # fp32's error is relative to the logits, which cancel in both the loss and the softmax.
    size = exact.detach().nan_to_num(0, 0, 0).abs().max() + 1
    heaviest = 1 if weight is None else weight.max().item()
    assert_close(loss, expected, terms=expected.detach().abs() + size * heaviest)
    class_dim = min(1, logits.dim() - 1)
    counted = (target != options.get("ignore_index", -100)).cpu()
    mass = grad.cpu().double().abs() * heaviest * counted
    if options.get("reduction", "mean") == "mean" and counted.any():
        mass /= counted.sum() if weight is None else weight.cpu()[target.cpu()[counted]].sum()
    probability = exact.detach().softmax(class_dim)
    terms = exact.grad.abs() + size * probability * mass.unsqueeze(class_dim)
    assert_close(ours.grad, exact.grad, terms=terms + torch.finfo(torch.float32).tiny * 1e9)
    assert all(map(torch.equal, given, before))
    backend.assert_ran("xentropy/forward", "xentropy/backward")
    if options.get("reduction") != "none":
        backend.assert_ran("xentropy/total")
