import pytest
import torch
import torch.nn.functional as F

from halfstep.xentropy import _linear, linear_cross_entropy
from halfstep.xentropy.scored import scored_linear_cross_entropy
from tests.support.layouts import leaves


@pytest.mark.parametrize(("smoothing", "counts"), [(0.0, False), (0.1, False), (0.1, True)])
@pytest.mark.parametrize("ignored", [slice(0, None, 3), slice(None)], ids=["some", "all"])
def test_the_scores_of_every_chunk_are_summed(backend, smoothing, counts, ignored, monkeypatch):
    monkeypatch.setattr(_linear, "_chunk_rows", lambda operands: 8)
    layer = [backend.randn(*shape) for shape in [(21, 12), (37, 12), (37,)]]
    logits = F.linear(*(each.double() for each in layer))
    target = logits.argmax(1)
    target[::2] = 5
    target[ignored] = 1
    options = {"ignore_index": 1, "label_smoothing": smoothing}

    x, w, b = ours = leaves(*layer)
    scores = scored_linear_cross_entropy(
        x, w, target, linear_bias=b, counts_correct=counts, **options
    )
    (3 * scores.loss).backward()
    if (target != 1).any():
        backend.assert_ran("xentropy/forward", "xentropy/backward")
    x, w, b = plain = leaves(*layer)
    loss = linear_cross_entropy(x, w, target, linear_bias=b, reduction="sum", **options)
    (3 * loss).backward()

    assert torch.equal(scores.loss, loss)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(ours, plain, strict=True))
    nll_loss = F.cross_entropy(logits, target, ignore_index=1, reduction="sum")
    torch.testing.assert_close(scores.nll_loss, nll_loss.float())
    assert not scores.nll_loss.requires_grad
    correct = ((logits.argmax(1) == target) & (target != 1)).sum()
    assert scores.correct == (correct if counts else None)


def test_torchs_ops_give_the_same_scores_and_double_backward():
    x, w, target = torch.randn(9, 4).double(), torch.randn(5, 4).double(), torch.arange(9) % 5

    def scores(x):
        return scored_linear_cross_entropy(x, w, target, label_smoothing=0.1, counts_correct=True)

    torch.testing.assert_close(
        torch.func.jvp(lambda x: scores(x)[:2], (x,), (x,))[0], scores(x)[:2]
    )
    assert torch.func.vmap(scores)(x[None]).correct == scores(x).correct
    assert torch.autograd.gradgradcheck(lambda x: scores(x).loss, x.requires_grad_())
