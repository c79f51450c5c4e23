import pytest
import torch

import xentropy_cuda
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from tests.apex import reference
from tests.support.compare import assert_close
from tests.support.layouts import leaves

CLASSES = 301


def case(backend, dtype, smoothing, padding):
    """Logits, labels and upstream gradient; then float64 losses, log-sum-exp and gradient."""
    logits, grad = backend.randn(9, CLASSES, dtype=dtype) * 3, backend.randn(9)
    labels = torch.randint(CLASSES, (9,))
    labels[2], labels[5] = 0, padding
    (exact,) = leaves(logits, dtype=torch.float64)
    losses = reference.cross_entropy(exact, labels, smoothing, padding)
    losses.backward(reference.exact(grad))
    return logits, labels.to(backend.device), grad, (losses, exact.logsumexp(1), exact.grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("arguments", [(), (0.1, -100, True), (0.3, 7, False)])
def test_loss(backend, dtype, arguments):
    smoothing, padding = arguments[:2] or (0.0, 0)
    logits, labels, grad, (losses, _, logits_grad) = case(backend, dtype, smoothing, padding)
    actual = SoftmaxCrossEntropyLoss.apply(logits.requires_grad_(), labels, *arguments)
    actual.backward(grad)
    assert actual.dtype == torch.float32
    assert (actual[2] == 0) == (padding == 0)
    assert_close(actual, losses)
    assert_close(logits.grad, logits_grad)
    backend.assert_ran("xentropy/forward", "xentropy/backward")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_extension(backend, dtype):
    logits, labels, grad, expected = case(backend, dtype, 0.1, -100)
    before = logits.clone()
    losses, log_sum_exp = xentropy_cuda.forward(logits, labels, 0.1, True)
    logits_grad = xentropy_cuda.backward(grad, logits, log_sum_exp, labels, 0.1)
    assert_close(losses, expected[0])
    assert_close(log_sum_exp, expected[1] * (labels.cpu() >= 0))
    assert_close(logits_grad, expected[2])
    assert logits_grad.dtype == dtype
    assert torch.equal(logits, before)
    backend.assert_ran("xentropy/forward", "xentropy/backward")


def test_extension_under_large_logits(backend):
    logits = torch.full((1, 4), -1e9, device=backend.device)
    labels = torch.zeros(1, dtype=torch.long, device=backend.device)
    losses, log_sum_exp = xentropy_cuda.forward(logits, labels, 0.0, True)
    grad = xentropy_cuda.backward(torch.ones_like(losses), logits, log_sum_exp, labels, 0.0)
    assert_close(grad, torch.tensor([[-0.75, 0.25, 0.25, 0.25]], dtype=torch.float64))
    backend.assert_ran("xentropy/backward")


def test_extension_refuses_bad_arguments():
    logits, labels = torch.ones(3, 5), torch.tensor([0, 1, 2])
    with pytest.raises(IndexError, match="target 5"):
        xentropy_cuda.forward(logits, labels + 3, 0.0, False)
    with pytest.raises(ValueError, match="shape"):
        xentropy_cuda.forward(logits, labels[:2], 0.0, False)
    with pytest.raises(ValueError, match="smoothing"):
        xentropy_cuda.forward(logits, labels, 1.5, False)
    with pytest.raises(ValueError, match="log_sum_exp"):
        xentropy_cuda.backward(torch.ones(3), logits, torch.ones(2), labels, 0.0)
