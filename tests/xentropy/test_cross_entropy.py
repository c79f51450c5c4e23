import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import float16
from torch.utils.checkpoint import checkpoint

from halfstep.xentropy import FusedCrossEntropyLoss, cross_entropy
from tests.support.compare import DTYPES, assert_close
from tests.support.layouts import LAYOUTS, leaves, saved_for_backward
from tests.xentropy.reference import check_cross_entropy, exact_loss, targets


def case(backend, rows=9, classes=1001, dtype=float16, ignored=0.3):
    return backend.randn(rows, classes, dtype=dtype) * 3, targets(
        backend, (rows,), classes, ignored
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_each_option(backend, dtype, reduction, weighted, smoothing):
    weight = backend.randn(1001, dtype=dtype).abs() + 0.1 if weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing}
    check_cross_entropy(backend, *case(backend, dtype=dtype), weight, **options)


@pytest.mark.parametrize("classes", [1, 2, 7, 39, 250, 5003, 30522, 128257])
def test_each_launch_plan(backend, classes):
    rows = 133 if classes < 1000 else 19
    check_cross_entropy(backend, *case(backend, rows, classes), label_smoothing=0.1)


@pytest.mark.parametrize("shape", [(11,), (2, 11, 3), (2, 11, 3, 4)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_classes_come_second_as_in_torch(backend, shape, reduction):
    target = targets(backend, shape[:1] + shape[2:] if len(shape) > 1 else (), 11)
    check_cross_entropy(backend, backend.randn(*shape), target, reduction=reduction)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["logits", "target", "weight", "grad"])
def test_any_layout(backend, layout, which):
    logits, target = case(backend)
    weight, grad = backend.randn(1001).abs(), backend.randn(9)
    tensors = {"logits": logits, "target": target, "weight": weight, "grad": grad}
    tensors[which] = LAYOUTS[layout](tensors[which])
    check_cross_entropy(backend, **tensors, reduction="none", label_smoothing=0.1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("value", [-1e9, 1e9, -math.inf, math.inf], ids=str)
def test_equal_logits_of_any_size(backend, dtype, smoothing, value):
    limits = torch.finfo(dtype)
    logits = torch.full((1, 4), min(max(value, limits.min), limits.max), dtype=dtype)
    (logits,) = leaves(logits.to(backend.device))
    loss = cross_entropy(logits, logits.new_zeros(1, dtype=torch.long), label_smoothing=smoothing)
    loss.backward()
    grad = torch.tensor([[-0.75, 0.25, 0.25, 0.25]], dtype=torch.float64) * (1 - smoothing)
    assert_close(loss, torch.tensor(math.log(4), dtype=torch.float64))
    assert_close(logits.grad, grad)
    backend.assert_ran("xentropy/forward", "xentropy/backward")


@pytest.mark.parametrize("offset", [-(2.0**20), 2.0**20])
@pytest.mark.parametrize("classes", [7, 5003])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("twice", [False, True], ids=["first order", "create_graph"])
def test_an_offset_that_a_row_shares_changes_nothing(backend, offset, classes, weighted, twice):
    def results(values):
        (logits,) = leaves(values)
        losses = cross_entropy(logits, target, weight, reduction="none", label_smoothing=0.1)
        return losses, *torch.autograd.grad(losses.sum(), logits, create_graph=twice)

    logits, target = case(backend, classes=classes, dtype=torch.float32)
    logits = (logits * 4).round() / 4  # so that adding the offset rounds nothing
    weight = backend.randn(classes).abs() if weighted else None
    assert all(map(torch.equal, results(logits + offset), results(logits)))
    backend.assert_ran("xentropy/forward")


def test_expanded_logits_and_gradient(backend):
    logits, target = case(backend)
    grad = torch.ones((), device=backend.device).expand(9)
    check_cross_entropy(backend, logits[:1].expand(9, -1), target, grad=grad, reduction="none")


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_narrow_targets_and_a_class_as_ignore_index(backend, dtype):
    target = targets(backend, (40,), 5).to(dtype)
    check_cross_entropy(backend, backend.randn(40, 5), target, ignore_index=0)


def test_masked_and_huge_logits(backend):
    logits, target = case(backend)
    logits[:, 500:] = -math.inf
    logits[0, 3], logits[1, 4] = 60000, -60000
    check_cross_entropy(backend, logits, target.clamp(max=499))


@pytest.mark.parametrize("rows", [0, 9])
@pytest.mark.parametrize("weighted", [False, True])
def test_no_targets_give_zero(backend, rows, weighted):
    logits, target = case(backend, rows, ignored=1.0)
    weight = backend.randn(1001).abs() if weighted else None
    loss = cross_entropy(logits.requires_grad_(), target, weight, label_smoothing=0.1)
    loss.backward()
    assert loss.item() == 0
    assert torch.equal(logits.grad, torch.zeros_like(logits))
    backend.assert_ran("xentropy/total")


@pytest.mark.parametrize("poison", [math.nan, -math.inf, math.inf])
def test_an_ignored_row_may_hold_anything(backend, poison):
    logits, target = case(backend, ignored=0.0)
    target[4] = -100
    clean, poisoned = leaves(logits, logits.index_fill(0, target.new_tensor([4]), poison))
    losses = [cross_entropy(x, target, label_smoothing=0.1) for x in (clean, poisoned)]
    sum(losses).backward()
    assert torch.equal(*losses)
    assert torch.equal(clean.grad, poisoned.grad)
    assert not poisoned.grad[4].any()
    backend.assert_ran("xentropy/backward")


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_overflow_in_a_counted_row_is_not_hidden(backend, poison):
    logits, target = case(backend, ignored=0.0)
    logits[4, 77] = poison
    loss = cross_entropy(logits.requires_grad_(), target)
    loss.backward()
    assert not loss.isfinite()
    assert not logits.grad[4].isfinite().all()
    backend.assert_ran("xentropy/backward")


@pytest.mark.extended
def test_a_mean_whose_sum_would_overflow_fp16(backend):
    logits, target = case(backend, 8192, 4096, ignored=0.0)
    assert_close(cross_entropy(logits, target), exact_loss(logits.cpu().double(), target))
    backend.assert_ran("xentropy/forward", "xentropy/total")


@pytest.mark.parametrize("stray", [1001, -1, 2**40])
def test_target_out_of_range(backend, stray):
    logits, target = case(backend, ignored=0.0)
    weight = backend.randn(1001).abs()
    target[4] = stray
    if backend.device.type == "cpu" and not backend.is_cuda:
        with pytest.raises(IndexError, match=f"target {stray} is out of range"):
            cross_entropy(logits, target, weight)
        return
    losses = cross_entropy(logits.requires_grad_(), target, weight, reduction="none")
    losses.sum().backward()
    only_that_row = [row == 4 for row in range(9)]
    assert losses.isnan().tolist() == logits.grad.isnan().any(1).tolist() == only_that_row
    assert cross_entropy(logits, target, weight).isnan()
    backend.assert_ran("xentropy/forward", "xentropy/backward", "xentropy/total")


def test_saves_the_logits_and_two_floats_per_row(backend):
    logits, target = case(backend)
    saved = saved_for_backward(lambda: cross_entropy(logits.requires_grad_(), target))
    new = [t for t in saved if t.data_ptr() not in (logits.data_ptr(), target.data_ptr())]
    assert sorted(t.numel() for t in new) == [1, 2 * 9]  # the 1 is the mean's divisor


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_probability_targets(reduction):
    logits, target, weight = torch.randn(6, 9).half(), torch.rand(6, 9).softmax(1), torch.rand(9)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    expected = F.cross_entropy(logits.double(), target.double(), weight.double(), **options)
    assert_close(cross_entropy(logits, target, weight, **options), expected)


def test_float64_has_first_and_second_derivatives():
    target, weight = torch.tensor([1, -100, 4]), torch.rand(5)

    def loss(logits):
        return cross_entropy(logits, target, weight, label_smoothing=0.1)

    logits = leaves(torch.randn(3, 5).double())
    assert torch.autograd.gradcheck(loss, logits, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, logits)
    assert_close(torch.func.grad(loss)(*logits), torch.autograd.grad(loss(*logits), logits)[0])


def test_module_copies_and_checkpointing_equal_the_function(backend):
    logits, target = case(backend)
    weight, options = backend.randn(1001).abs(), {"reduction": "sum", "label_smoothing": 0.1}
    module = FusedCrossEntropyLoss(weight, **options)
    results = []
    for run in (
        lambda x, t: cross_entropy(x, t, weight, **options),
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        lambda x, t: checkpoint(module, x, t, use_reentrant=True),
        lambda x, t: checkpoint(module, x, t, use_reentrant=False),
    ):
        (x,) = leaves(logits)
        loss = run(x, target)
        loss.backward()
        results.append((loss, x.grad))
    assert all(all(map(torch.equal, result, results[0])) for result in results)
    backend.assert_ran("xentropy/backward")


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"input": torch.ones(2, 8, dtype=torch.int64)}, TypeError, "input"),
        ({"input": torch.ones(2, 0)}, ValueError, "input"),
        ({"input": torch.ones(())}, ValueError, "input"),
        ({"target": [0, 1]}, TypeError, "target"),
        ({"target": torch.zeros(2)}, TypeError, "target"),
        ({"target": torch.zeros(3, dtype=torch.int64)}, ValueError, "target"),
        ({"target": torch.zeros(2, dtype=torch.int64, device="meta")}, ValueError, "target is on"),
        ({"target": torch.ones(2, 8), "ignore_index": 0}, ValueError, "ignore_index"),
        ({"weight": torch.ones(7)}, ValueError, "weight"),
        ({"weight": torch.ones(8, requires_grad=True)}, ValueError, "weight"),
        ({"ignore_index": None}, TypeError, "ignore_index"),
        ({"reduction": "average"}, ValueError, "reduction"),
        ({"label_smoothing": 1.1}, ValueError, "label_smoothing"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    good = {"input": torch.ones(2, 8), "target": torch.zeros(2, dtype=torch.int64)}
    with pytest.raises(error, match=named):
        cross_entropy(**good | change)


@pytest.mark.slow
def test_over_two_billion_elements(backend):
    classes = 30522
    logits = torch.zeros(2**31 // classes + 2, classes, dtype=float16, device=backend.device)
    logits[-1] = backend.randn(classes)
    target = targets(backend, (len(logits),), classes)
    whole, last = leaves(logits, logits[-1:].clone())
    losses = cross_entropy(whole, target, reduction="none")
    alone = cross_entropy(last, target[-1:], reduction="none")
    (losses.sum() + alone.sum()).backward()
    assert_close(losses[-1:], alone.double())
    assert_close(whole.grad[-1:], last.grad.double(), roundings=2)
    backend.assert_ran("xentropy/forward", "xentropy/backward")
