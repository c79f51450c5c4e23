"""Cross-entropy in float64, and the one check that every case goes through."""

import torch
import torch.nn.functional as F

from halfstep.xentropy import cross_entropy
from halfstep.xentropy.token_scores import TokenScores, token_scores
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


def exact_scores(logits, target):
    """The fields of `TokenScores`, from float64 logits."""
    target = target.cpu()
    terms, counted = logits.log_softmax(-1), target != -100
    scores = [
        terms.gather(-1, target.clamp(min=0)[..., None])[..., 0],
        -(terms.exp() * terms.clamp(min=-1e4)).sum(-1),
        (2 * terms).logsumexp(-1),
        logits.mean(-1),
        logits.argmax(-1) == target,
    ]
    return TokenScores._make(each.where(counted, each.new_zeros(())) for each in scores)


def check_scores_of(backend, logits, target):
    """Score given logits: each row is a column of the weight, so that the product is exact."""
    rows = torch.eye(len(logits), dtype=logits.dtype, device=logits.device)
    check_scores(token_scores(rows, logits.t(), target), logits.cpu().double(), target)
    backend.assert_ran("xentropy/scores")


def check_scores(scores, logits, target, rounding=1):
    expected = exact_scores(logits.detach(), target)
    size = (logits.detach().nan_to_num(0, 0, 0).abs().max() + 1) * rounding
    for actual, wanted in zip(scores[:4], expected, strict=False):
        assert actual.dtype == torch.float32
        assert_close(actual, wanted, terms=size + wanted.nan_to_num(0, 0, 0).abs())
    if rounding == 1:
        assert torch.equal(scores.is_top1.cpu(), expected.is_top1)
