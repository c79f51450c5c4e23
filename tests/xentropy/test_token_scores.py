import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from halfstep.xentropy import _linear
from halfstep.xentropy import token_scores as module
from halfstep.xentropy.token_scores import token_scores
from tests.support.compare import DTYPES, FP32_ERROR, assert_close
from tests.support.layouts import LAYOUTS, leaves
from tests.support.products import Products
from tests.xentropy.reference import check_scores, check_scores_of, exact_scores, targets

CLASSES, FEATURES, CHUNK = 301, 12, 8
FEW, MANY = (1, 11), (2, 19)  # only the first has less gradient in its logits than in its weight


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "_chunk_rows", lambda *_: CHUNK)


def case(backend, dtype=float32, shape=MANY, ignored=0.2):
    shapes = [(*shape, FEATURES), (CLASSES, FEATURES), (CLASSES,)]
    input, weight, bias = (backend.randn(*each, dtype=dtype) for each in shapes)
    return [input, weight / 4, bias], targets(backend, shape, CLASSES, ignored)


def by_row(scores):
    factors = torch.linspace(-50, 100, scores.log_probs.numel()).view_as(scores.log_probs)
    return (scores.log_probs * factors.to(scores.log_probs)).sum()


def nll(scores):
    return scores.log_probs.sum() * -70


def dft(scores):
    return (scores.log_probs * scores.log_probs.detach().exp()).sum() * -7000


def with_entropy(scores):
    return by_row(scores) + 30 * scores.entropy.sum()


def check(backend, layer, target, loss, weighting=None):
    x, w, b = ours = leaves(*layer)
    scores = token_scores(x, w, target, linear_bias=b, weighting=weighting)
    loss(scores).backward()
    # Where products are in 16 bits, the logits and their gradients are rounded.
    product = _linear.product_dtype(x.flatten(0, -2), w, b)
    rounding = max(1, torch.finfo(product).eps / FP32_ERROR)

    x, w, b = exact = leaves(*layer, dtype=float64)
    logits = F.linear(x, w, b)
    logits.retain_grad()
    loss(exact_scores(logits, target)).backward()
    check_scores(scores, logits, target, rounding)
    g = logits.grad.abs().flatten(0, -2) * (logits.abs().max() + 1) * rounding
    terms = [(g @ w.abs()).view(x.shape), g.t() @ x.abs().flatten(0, -2), g.sum(0)]
    for tensor, reference, bound in zip(ours, exact, terms, strict=True):
        if tensor is not None:
            assert_close(tensor.grad, reference.grad, terms=bound)
    backend.assert_ran("xentropy/scores", "xentropy/backward")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "loss", "weighting"),
    [
        pytest.param(FEW, by_row, None, id="kept"),
        pytest.param(MANY, by_row, None, id="computed again"),
        pytest.param(MANY, dft, torch.exp, id="foreseen"),
        pytest.param(MANY, by_row, torch.ones_like, id="foreseen wrongly"),
    ],
)
def test_matches_float64(backend, dtype, shape, loss, weighting):
    check(backend, *case(backend, dtype, shape), loss, weighting)


def test_entropy_has_a_gradient(backend):
    check(backend, *case(backend), with_entropy, torch.ones_like)


@pytest.mark.parametrize("backend", ["torch", "simd"], indirect=True)
@pytest.mark.parametrize("weighting", [None, torch.ones_like])
def test_a_cpu_with_bf16_instructions(backend, weighting, monkeypatch):
    monkeypatch.setattr(_linear, "has_matrix_hardware", lambda dtype: True)
    with torch.autocast("cpu", bfloat16):
        check(backend, *case(backend), nll, weighting)


@pytest.mark.parametrize("layout", ["offset", "strided", "negated lazily"])
def test_any_layout_and_no_bias(backend, layout):
    (input, weight, _), target = case(backend, shape=FEW)
    lay = LAYOUTS[layout]
    check(backend, [lay(input), lay(weight), None], lay(target), by_row)


@pytest.mark.parametrize("classes", [1, 7, 40, 2503, 9001])
def test_ties_offsets_and_far_logits(backend, classes):
    logits, last = backend.randn(7, classes) * 4, classes - 1
    target = torch.tensor([0, last, last, last // 2, -100, last, 0], device=backend.device)
    logits[:2, 0] = logits[:2, last] = logits[2, last] = 30  # argmax takes the first of equal ones
    logits[3] -= 5000
    logits[5, : last // 2] = -1e30
    logits[6, last] = 300
    check_scores_of(backend, logits[:5], target[:5])
    check_scores_of(backend, logits[6:], target[6:])
    entropy = token_scores(torch.ones_like(logits[:1, :1]), logits[5:6].t(), target[5:6]).entropy
    assert_close(entropy, exact_scores(logits[5:6].cpu().double(), target[5:6]).entropy, terms=30)


def test_masked_classes_and_nan(backend):
    (input, weight, bias), target = case(backend, shape=(5,), ignored=0)
    bias[:100], target[:4], target[4] = -torch.inf, 200, -100
    input[3:] = torch.nan
    x, w = leaves(input, weight)
    scores = token_scores(x, w, target, linear_bias=bias)
    exact = exact_scores(F.linear(*leaves(input, weight, bias, dtype=float64)), target)
    for actual, expected in zip(scores[:3], exact, strict=False):
        assert_close(actual, expected.detach(), terms=10)
    assert scores.log_probs.isnan().tolist() == [False, False, False, True, False]
    target[3] = -100
    token_scores(x, w, target, linear_bias=bias).log_probs.sum().backward()
    assert w.grad.isfinite().all() and not x.grad[3:].any()


@pytest.mark.parametrize("shape", [(3, 0), MANY])
@pytest.mark.parametrize("weighting", [None, torch.exp])
def test_no_labels_give_zero_gradients(backend, shape, weighting):
    layer, target = case(backend, shape=shape, ignored=1)
    x, w, b = layer = leaves(*layer)
    scores = token_scores(x, w, target, linear_bias=b, weighting=weighting)
    dft(scores).backward()
    assert all(each.shape == shape and not each.any() for each in scores)
    assert not any(each.grad.any() for each in layer)


@pytest.mark.parametrize(
    ("shape", "trains", "loss", "weighting", "count"),
    [
        (MANY, False, by_row, None, 2),
        (FEW, True, by_row, None, 3),
        (MANY, True, nll, torch.ones_like, 3),
        (MANY, True, dft, torch.exp, 3),
        (MANY, True, by_row, None, 4),
    ],
)
def test_the_products_that_it_takes(backend, shape, trains, loss, weighting, count):
    (input, weight, _), target = case(backend, shape=shape, ignored=0)
    token_scores(input, weight, target)  # the first-use check
    layer = input.requires_grad_(), weight.requires_grad_(trains)
    with Products(CLASSES) as products:
        loss(token_scores(*layer, target, weighting=weighting)).backward()
    assert len(products.seen) == count * -(-target.numel() // CHUNK)
    assert all(min(each.shape) <= FEATURES for each in sum(products.seen, []))  # noqa: RUF017


@pytest.mark.parametrize("shape", [FEW, MANY])
def test_a_second_backward_and_a_pass_with_no_gradients_agree(backend, shape):
    (input, weight, _), target = case(backend, shape=shape)
    layer = leaves(input, weight)
    scores = token_scores(*layer, target, weighting=torch.ones_like)
    assert all(map(torch.equal, scores, token_scores(input, weight, target)))
    first = torch.autograd.grad(nll(scores), layer, retain_graph=True)
    for a, b in zip(first, torch.autograd.grad(nll(scores), layer), strict=True):
        assert_close(a, b.double())


@pytest.mark.parametrize("shape", [FEW, MANY])
@pytest.mark.parametrize(("loss", "weighting"), [(nll, torch.ones_like), (dft, torch.exp)])
def test_the_loss_scale_comes_before_any_rounding_to_fp16(backend, shape, loss, weighting):
    """Unscaled, every gradient would be below fp16's least value."""
    (input, weight, _), target = case(backend, shape=shape)
    layer = [input.half() * 2**-9, weight.half() * 2**-9]
    ours, exact = leaves(*layer), leaves(*layer, dtype=float64)
    factor = 2.0**-26 if loss is nll else 2.0**-24
    (loss(token_scores(*ours, target, weighting=weighting)) * factor * 2**26).backward()
    (loss(exact_scores(F.linear(*exact), target)) * factor * 2**26).backward()
    for tensor, reference in zip(ours, exact, strict=True):
        assert tensor.grad.dtype == float16 and reference.grad.abs().max() * 2**-26 < 2**-24
        error = (tensor.grad.cpu().double() - reference.grad).norm()
        assert error < 2 * torch.finfo(float16).eps * reference.grad.norm()


def test_double_backward():
    x, w = torch.randn(9, 4).double(), torch.randn(5, 4).double()
    target = (torch.arange(9) % 6 - 1).where(torch.arange(9) % 6 > 0, -100)
    assert torch.autograd.gradgradcheck(lambda *t: token_scores(*t, target)[:2], leaves(x, w))


def test_bad_input(backend):
    (input, weight, _), target = case(backend, shape=FEW)
    with pytest.raises(ValueError, match="target must have shape"):
        token_scores(input, weight, target[:, 1:])
    target[0, 0] = CLASSES
    if backend.device.type == "cpu" and not backend.is_cuda:
        with pytest.raises(IndexError, match="out of range"):
            token_scores(input, weight, target)
    else:
        assert token_scores(input, weight, target).log_probs[0, 0].isnan()
