import math

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from halfstep.xentropy import _functional, _head, _linear, linear_cross_entropy
from tests.support.backends import ON_CUDA_DEVICE
from tests.support.compare import DTYPES, FP32_ERROR, assert_close
from tests.support.layouts import LAYOUTS, leaves
from tests.support.products import Products
from tests.xentropy.reference import exact_loss, targets


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for name in ("_CPU_CHUNK_LOGITS", "_CPU_LEAST_ROWS", "_ACCELERATOR_CHUNK_LOGITS"):
        monkeypatch.setattr(_linear, name, 16)
    monkeypatch.setattr(_head, "_CPU_BLOCK_CLASSES", 400)


def case(backend, dtype=float16, shape=(3, 17), ignored=0.3):
    layer = [backend.randn(*s, dtype=dtype) for s in [(*shape, 12), (1001, 12), (1001,)]]
    return [layer[0], layer[1] / 4, layer[2]], targets(backend, shape, 1001, ignored)


def check(backend, layer, target, weight=None, scale=100.0, **options):
    x, w, b = ours = leaves(*layer)
    loss = linear_cross_entropy(x, w, target, linear_bias=b, weight=weight, **options)
    grad = (torch.rand(loss.shape) + 1) * scale
    loss.backward(grad.to(loss))
    # Where products are in 16 bits, the logits and their gradients are rounded once each.
    product = _linear.product_dtype(x.flatten(0, -2), w, b)
    rounding = max(1, torch.finfo(product).eps / FP32_ERROR)

    x, w, b = exact = leaves(*layer, dtype=torch.float64)
    logits = F.linear(x, w, b).flatten(0, -2)
    logits.retain_grad()
    expected = exact_loss(logits, target.flatten(), weight, **options).view(loss.shape)
    expected.backward(grad.double())

    size = (logits.abs().max() + 1) * rounding
    assert loss.dtype == float32
    assert_close(loss, expected, terms=size * (expected.abs() + 1))
    g = logits.grad.abs() * size
    terms = [(g @ w.abs()).view(x.shape), g.t() @ x.abs().flatten(0, -2), g.sum(0)]
    for tensor, reference, bound in zip(ours, exact, terms, strict=True):
        if tensor is not None:
            assert_close(tensor.grad, reference.grad, terms=bound)
    backend.assert_ran("xentropy/forward", "xentropy/backward")
    return ours


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [0.0, 0.3])
def test_matches_float64(backend, dtype, reduction, ignored):
    layer, target = case(backend, dtype, ignored=ignored)
    weight = backend.randn(1001).abs() + 0.1
    check(backend, layer, target, weight, reduction=reduction, label_smoothing=0.1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_few_rows_match_float64(backend, dtype, reduction):
    layer, target = case(backend, dtype, shape=(11,))
    check(backend, layer, target, reduction=reduction, label_smoothing=0.1)


def test_few_rows_keep_less_than_the_weight_s_gradient_and_allow_a_second_backward(backend):
    (input, weight, _), target = case(backend, shape=(6,))
    layer, kept = leaves(input, weight), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        loss = linear_cross_entropy(*layer, target)
    assert sum(t.numel() for t in kept if t is not layer[1]) < 0.6 * weight.numel()
    first = torch.autograd.grad(loss, layer, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, layer)))
    backend.assert_ran("xentropy/backward")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_no_bias(backend, layout):
    (input, weight, _), target = case(backend)
    check(backend, [LAYOUTS[layout](input), LAYOUTS[layout](weight), None], LAYOUTS[layout](target))


def test_16_bit_input_with_fp32_weights_under_autocast(backend):
    (input, weight, bias), target = case(backend, float32)
    with torch.autocast(backend.device.type, float16):
        check(backend, [input.half(), weight, bias], target)


@pytest.mark.parametrize("backend", ["torch", "simd"], indirect=True)
@pytest.mark.parametrize("has_hardware", [True, False])
@pytest.mark.parametrize("stored", [bfloat16, float32], ids=str)
@pytest.mark.parametrize(("rows", "reduction"), [(11, "mean"), (51, "mean"), (51, "none")])
def test_a_cpu_multiplies_in_bf16_if_it_has_the_instructions(
    backend, has_hardware, stored, rows, reduction, monkeypatch
):
    monkeypatch.setattr(_linear, "has_matrix_hardware", lambda dtype: has_hardware)
    layer, target = case(backend, stored, shape=(rows,))
    with torch.autocast("cpu", bfloat16, enabled=stored is float32):
        check(backend, layer, target, reduction=reduction)
        with Products(1) as products:
            loss = linear_cross_entropy(*leaves(*layer[:2]), target, reduction=reduction)
            loss.sum().backward()
    dtypes = {matrix.dtype for matrices in products.seen for matrix in matrices}
    assert dtypes == {bfloat16 if has_hardware else float32}


@pytest.mark.parametrize("backend", ["torch", "simd"], indirect=True)
@pytest.mark.parametrize("stored", [bfloat16, float32], ids=str)
def test_a_mean_that_all_classes_share_cancels_before_rounding(backend, stored, monkeypatch):
    monkeypatch.setattr(_linear, "has_matrix_hardware", lambda dtype: True)
    input, target = backend.randn(64, 64, dtype=bfloat16) / 100, torch.arange(64)
    weight = (backend.randn(9000, 64) + 30 * backend.randn(64)).to(bfloat16) / 32

    def gradient(loss_of, dtype):
        x, w = input.to(dtype, copy=True).requires_grad_(), weight.to(dtype)
        with torch.autocast("cpu", bfloat16):
            return torch.autograd.grad(loss_of(x, w), x)[0]

    def plain(x, w):
        return F.cross_entropy(F.linear(x, w), target, reduction="sum")

    ours = gradient(lambda x, w: linear_cross_entropy(x, w, target, reduction="sum"), stored)
    exact = gradient(plain, torch.float64)
    assert (ours - exact).norm() <= 2 * (gradient(plain, stored) - exact).norm()
    backend.assert_ran("xentropy/backward")


def test_the_choice_of_bf16_products_compiles():
    input, weight = torch.randn(2, 20, 16, dtype=bfloat16)
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="eager")
    operands = input, weight, torch.arange(20)
    assert torch.equal(compiled(*operands), linear_cross_entropy(*operands))


class WideProducts(TorchDispatchMode):
    """`out_dtype=`, which torch has only on GPUs."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__ in ("mm.dtype", "addmm.dtype_out") and not args[0].is_cuda:
            *matrices, dtype = args
            op, args = op.overloadpacket, [matrix.to(dtype) for matrix in matrices]
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("product", [float16, float32])
@pytest.mark.parametrize("rows", [400, 12])
def test_the_loss_scale_comes_before_any_rounding(backend, product, rows, monkeypatch):
    for module in (_linear, _functional):
        monkeypatch.setattr(module, "product_dtype", lambda *layer: product)
    (input, weight, _), target = case(backend, shape=(rows,))
    with WideProducts():
        input, *_ = check(
            backend, [input, weight * (5e-6 * rows / 400), None], target, scale=16384.0
        )
    # Unscaled, every one of these would have been zero in fp16.
    assert 0 < input.grad.float().abs().max() / 16384 < 2.0**-24


def vocabulary_case(backend, classes, dtype):
    shapes = [(21, 16), (classes, 16), (classes,)]
    layer = [backend.randn(*shape, dtype=dtype) / 2 for shape in shapes]
    return layer, targets(backend, (21,), classes, 0.3)


@pytest.mark.parametrize("backend", ON_CUDA_DEVICE, indirect=True)
@pytest.mark.parametrize(("classes", "reduction"), [(30522, "mean"), (50257, "none")])
@pytest.mark.parametrize("stored", [float16, float32], ids=str)
def test_a_gpu_multiplies_rows_of_whole_16_bytes(backend, classes, reduction, stored):
    layer, target = vocabulary_case(backend, classes, stored)
    with torch.autocast("cuda", float16):
        check(backend, layer, target, reduction=reduction, label_smoothing=0.1)
        x, w, b = leaves(*layer)
        with Products(classes) as products:
            linear_cross_entropy(x, w, target, linear_bias=b, reduction=reduction).sum().backward()
    assert len(products.seen) == 2 * (4 if reduction == "none" else 3)  # in two chunks
    products.assert_aligned()


@pytest.mark.parametrize("backend", ON_CUDA_DEVICE, indirect=True)
def test_an_aligned_weight_is_not_copied(backend):
    (input, weight, _), target = vocabulary_case(backend, 1000, float16)
    with Products(1000) as products:
        linear_cross_entropy(input, weight, target)
    assert {matrices[1].data_ptr() for matrices in products.seen} == {weight.data_ptr()}


@pytest.mark.parametrize("backend", ["torch", "emulator"], indirect=True)
def test_padding_the_vocabulary_changes_nothing(backend, monkeypatch):
    monkeypatch.setattr(_head, "aligned_classes", lambda classes, *_: classes + 7)
    monkeypatch.setattr(_linear, "head_for", lambda input: _head.Head)
    layer, target = case(backend)
    check(backend, layer, target, backend.randn(1001).abs() + 0.1, label_smoothing=0.1)


@pytest.mark.parametrize("backend", ON_CUDA_DEVICE, indirect=True)
def test_a_target_in_the_padding_is_out_of_range(backend):
    (input, weight, _), target = vocabulary_case(backend, 1001, float16)
    target[0] = 1001
    losses = linear_cross_entropy(input, weight, target, reduction="none")
    assert losses.isnan().tolist() == [True] + [False] * 20


def test_an_ignored_row_may_hold_nan(backend):
    (input, weight, bias), target = case(backend, shape=(9,), ignored=0.0)
    input[4], target[4] = math.nan, -100
    x, w, b = layer = leaves(input, weight, bias)
    linear_cross_entropy(x, w, target, linear_bias=b).backward()
    assert all(tensor.grad.isfinite().all() for tensor in layer)
    assert not x.grad[4].any()
    backend.assert_ran("xentropy/backward")


@pytest.mark.parametrize("shape", [(3, 0), (3, 2)])
def test_no_targets_give_zero(backend, shape):
    layer, target = case(backend, shape=shape, ignored=1.0)
    x, w, b = layer = leaves(*layer)
    loss = linear_cross_entropy(x, w, target, linear_bias=b)
    loss.backward()
    assert loss.item() == 0
    assert all(torch.equal(tensor.grad, torch.zeros_like(tensor)) for tensor in layer)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_and_a_second_backward(backend, reentrant):
    (input, weight, _), target = case(backend)
    plain, checkpointed = leaves(input, weight), leaves(input, weight)
    loss = linear_cross_entropy(*plain, target)
    first = torch.autograd.grad(loss, plain, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, plain)))
    checkpoint(linear_cross_entropy, *checkpointed, target, use_reentrant=reentrant).backward()
    assert all(map(torch.equal, first, (tensor.grad for tensor in checkpointed)))
    backend.assert_ran("xentropy/backward")


def test_never_holds_the_whole_logits(backend):
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    (input, weight, _), target = case(backend, shape=(400,), ignored=0.0)
    with RecordSizes():
        linear_cross_entropy(*leaves(input, weight), target).backward()
    assert 1001 < max(sizes) <= 16 * 1001


@pytest.mark.parametrize(
    ("trained", "products"), [((True, True), 3), ((True, False), 2), ((False, False), 1)]
)
def test_multiplies_only_counted_rows_and_wanted_gradients(trained, products):
    input, weight = torch.randn(100, 12), torch.randn(50, 12)
    input.requires_grad, weight.requires_grad = trained
    target = torch.where(torch.arange(100) < 15, 7, -100)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        loss = linear_cross_entropy(input, weight, target)
        if loss.requires_grad:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * 15 * 12 * 50


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float64_has_first_and_second_derivatives(reduction):
    target = torch.tensor([1, -100, 4])

    def loss(input, weight, bias):
        return linear_cross_entropy(input, weight, target, linear_bias=bias, reduction=reduction)

    layer = leaves(*(torch.randn(shape).double() for shape in [(3, 4), (5, 4), (5,)]))
    assert torch.autograd.gradcheck(loss, layer)
    assert torch.autograd.gradgradcheck(loss, layer)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"input": torch.ones(2, 5)}, ValueError, "input"),
        ({"linear_weight": torch.ones(4)}, ValueError, "linear_weight"),
        ({"linear_weight": torch.ones(8, 4, device="meta")}, ValueError, "linear_weight is on"),
        ({"linear_bias": torch.ones(4)}, ValueError, "linear_bias"),
        ({"target": torch.zeros(2, 1, dtype=torch.int64)}, ValueError, "target"),
        ({"target": torch.ones(2, 8)}, TypeError, "target"),
        ({"target": torch.tensor([0, 8])}, IndexError, "target 8"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    good = {"input": torch.ones(2, 4), "linear_weight": torch.ones(8, 4), "target": torch.arange(2)}
    with pytest.raises(error, match=named):
        linear_cross_entropy(**good | change)


@pytest.mark.parametrize("backend", ["torch", "emulator"], indirect=True)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_onednn_meets_few_shapes_whatever_the_rows(backend, onednn_calls, monkeypatch, reduction):
    monkeypatch.setattr(_linear, "_CPU_LEAST_ROWS", 64)
    for rows, ignored in [(17, 0), (31, 0), (45, 0.4), (83, 0), (90, 0)]:
        layer = [backend.randn(*shape) / 4 for shape in [(rows, 16), (48, 16), (48,)]]
        target = targets(backend, (rows,), 48, ignored)
        check(backend, layer, target, reduction=reduction)
    assert {weight.shape[1] for weight in onednn_calls} == {16, 48, 32, 64}
