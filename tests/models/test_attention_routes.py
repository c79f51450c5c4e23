"""Which route attention takes on a GPU, and what happens when one of torch's kernels is wrong."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfstep
from halfstep.core import _backend_mode, torch_private
from halfstep.core.cuda import KernelsUnavailableError, gpu_of
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.attention.dense import DenseRoute
from halfstep.models.layers.attention.flash import FlashRoute
from halfstep.models.layers.attention.kernel import KernelRoute
from halfstep.models.layers.attention.padded import EfficientRoute
from halfstep.models.layers.attention.tiles import Tiles, padded_length
from tests.models.attention_cases import (
    BATCHES,
    HEADS,
    WIDTH,
    P,
    assert_agree,
    batch_of,
    both_passes,
    check_mixer,
    inputs_for,
    right_padded,
)
from tests.models.context_cases import (
    KINDS,
    all_passes,
    check_kind,
    cross_batch,
    exact_passes,
    inputs_of,
)
from tests.support.device_features import CudaFeatures
from tests.support.layouts import leaves, saved_for_backward

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


@pytest.fixture
def gpu(backend, monkeypatch):
    """It has checked nothing yet."""
    gpu = gpu_of(backend.randn(1))
    monkeypatch.setattr(gpu, "faults", {})
    monkeypatch.setattr(_backend_mode, "_reported", set())
    return gpu


@pytest.fixture
def ampere(gpu):
    if gpu.capability < 80 or not torch.backends.cuda.is_flash_attention_available():
        pytest.skip("needs a GPU and a torch with flash attention")
    return gpu


def route_of(backend, name="ragged", dtype=float16, size=16, **options):
    batch = batch_of(*BATCHES.get(name) or (right_padded(*name), False), backend.device)
    width = HEADS * size * (1 if options.get("cross") else 3)
    like, batch = backend.randn(0, width, dtype=dtype), batch._replace(source=batch.packing)
    bound = Attention(HEADS, **options).bind(like, batch)
    return bound and type(bound)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (dict(name="short"), KernelRoute),
        (dict(name=(64,) * 64), KernelRoute),
        (dict(name=(64,) * 65), FlashRoute),
        (dict(name=(64,) * 65, dtype=float32), KernelRoute),
        (dict(p=P, dtype=bfloat16), FlashRoute),
        (dict(name="padding"), FlashRoute),
        (dict(name="left", window=(9, 9)), FlashRoute),
        (dict(name="holes", window=(134, 134)), FlashRoute),
        (dict(name="holes", window=(9, 9)), EfficientRoute),
        (dict(name="padding", window=(9, 9)), EfficientRoute),
        (dict(name="short", causal=True, biased=True), KernelRoute),
        (dict(name="short", cross=True), KernelRoute),
        (dict(name="holes", causal=True), FlashRoute),
        (dict(name="padding", causal=True), EfficientRoute),
        (dict(name="padding", cross=True), FlashRoute),
        (dict(cross=True, dtype=float32), EfficientRoute),
        (dict(biased=True), EfficientRoute),
        (dict(biased=True, is_eager=True), DenseRoute),
        (dict(size=192), FlashRoute),
        (dict(size=200), EfficientRoute),
        (dict(dtype=float32), EfficientRoute),
        (dict(size=12), None),
        (dict(dtype=torch.float64), None),
        (dict(is_eager=True), DenseRoute),
        (dict(is_eager=True, causal=True), None),
    ],
)
def test_the_choice(backend, ampere, case, expected):
    assert route_of(backend, **case) is expected


def test_a_gpu_before_ampere(backend, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "capability", 75)
    assert route_of(backend) is EfficientRoute
    assert route_of(backend, dtype=bfloat16) is DenseRoute
    for name in ("full", "ragged"):
        check_mixer(backend, Attention(HEADS, P), batch_of(*BATCHES[name], backend.device), float16)


def test_torchs_switches_are_obeyed(backend, ampere):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert route_of(backend) is EfficientRoute
    with sdpa_kernel(SDPBackend.MATH):
        assert route_of(backend) is None
    halfstep.set_backend("torch")  # which is also ROCm's
    assert route_of(backend) is None


@pytest.mark.parametrize("name", ["ragged", "padding"])
def test_flash_copies_no_rows_and_never_waits(backend, ampere, name):
    batch, attention = batch_of(*BATCHES[name], backend.device), Attention(HEADS, P)
    qkv, grad = inputs_for(backend, batch, float16)
    with CudaFeatures().forbid_syncs():
        bound = attention.bind(qkv[:0], batch)
        output, saved = bound.forward(qkv, None)
        bound.backward(saved, None, grad, False)
    assert type(bound) is FlashRoute
    assert [each.data_ptr() for each in saved[:2]] == [qkv.data_ptr(), output.data_ptr()]
    assert not +backend.launches


def test_the_padded_route_saves_no_padding_and_never_waits(backend):
    batch, attention = batch_of(*BATCHES["holes"], backend.device), Attention(HEADS, window=(9, 9))
    qkv, grad = leaves(*inputs_for(backend, batch, float32))
    with CudaFeatures().forbid_syncs():
        saved = saved_for_backward(lambda: attention(qkv, batch, None).backward(grad))
    assert [each.shape for each in saved[:2]] == [qkv.shape, grad.shape]
    assert sum(each.nbytes for each in saved[2:]) < grad.nbytes / 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [float16, float32])
def test_no_kind_waits(backend, kind, dtype):
    batch = cross_batch(BATCHES["holes"], (right_padded(99, 3), True), backend.device)
    inputs, grad = inputs_of(backend, KINDS[kind], batch, dtype)
    with CudaFeatures().forbid_syncs():
        results = next(all_passes(KINDS[kind], batch, inputs, grad))
    assert_agree(
        [each.to(dtype) for each in results], exact_passes(KINDS[kind], batch, inputs, grad)
    )


def test_layers_share_a_bias_while_its_table_lives_unchanged(backend, monkeypatch):
    made, masked_bias = [], Tiles.masked_bias

    def record(*args):
        made.append(weakref.ref(bias := masked_bias(*args)))
        return bias

    attention, batch = KINDS["biased"], batch_of(*BATCHES["left"], backend.device)
    (qkv, table), grad = inputs_of(backend, attention, batch, float16)
    assert type(attention.bind(qkv[:0], batch)) is EfficientRoute
    monkeypatch.setattr(Tiles, "masked_bias", record)
    table = table.requires_grad_().clone()
    sum(attention(qkv, batch, None, table) for _ in range(3)).backward(grad)
    assert len(made) == 1
    output = attention(qkv, batch, None, table.mul_(2).detach_())
    assert_agree([output], exact_passes(attention, batch, [qkv, table], grad)[:1])
    del table
    assert [each() for each in made] == [None, None]


def test_the_padded_route_has_few_shapes(backend, monkeypatch):
    lengths = {length: padded_length(length) for length in range(1, 8193)}
    assert len({lengths[length] for length in range(1, 513)}) == 8
    assert all(n <= padded < max(n + 64, 1.25 * n) for n, padded in lengths.items())

    shapes, sdpa = set(), F.scaled_dot_product_attention

    def record(query, key, *args, **kwargs):
        shapes.add((query.shape[2], key.shape[2]))
        return sdpa(query, key, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    halfstep.set_backend("torch")
    for length in range(65, 193, 7):
        batch = batch_of(right_padded(length, 9), False, backend.device)
        Attention(HEADS)(backend.randn(length + 9, 3 * WIDTH), batch, None)
    assert shapes == {(128, 128), (192, 192)}


@pytest.mark.parametrize("dtype", [float16, float32])
def test_the_first_use_check_leaves_the_generators_alone(backend, gpu, dtype):
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    assert route_of(backend, dtype=dtype, p=P)
    assert set(gpu.faults.values()) == {None}
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_the_first_use_check_of_a_bias_runs_in_inference(backend, gpu):
    with torch.inference_mode():
        assert route_of(backend, p=P, biased=True) is EfficientRoute


def another_signature(op, *args, **options):
    return op(*args[:-1], **options)


def no_window(op, *args, scale, **window):
    return op(*args, scale=scale)


def another_mask(op, *args, **options):
    return op(
        *args[:-2], args[-2].view(torch.int64).add(64).view(torch.uint64), args[-1], **options
    )


def unwritten_rows(op, *args, **options):
    grad_q, grad_k, grad_v = op(*args, **options)
    return grad_q, grad_k.where(grad_k != 0, torch.nan), grad_v


@pytest.mark.parametrize(
    ("name", "fault", "window"),
    [
        ("flash_forward", another_signature, None),
        ("flash_forward", no_window, (9, 9)),
        ("flash_backward", another_mask, None),
        ("flash_backward", unwritten_rows, None),
    ],
)
def test_a_wrong_flash_is_not_used(backend, ampere, monkeypatch, name, fault, window):
    op = getattr(torch_private, name)
    monkeypatch.setattr(torch_private, name, lambda *args, **options: fault(op, *args, **options))
    with pytest.raises(KernelsUnavailableError, match="flash attention"):
        route_of(backend, p=P, window=window)
    halfstep.set_backend("auto")
    with pytest.warns(RuntimeWarning, match="flash attention"):
        assert route_of(backend, p=P, window=window) is EfficientRoute
    batch = batch_of(*BATCHES["ragged"], backend.device)
    check_mixer(backend, Attention(HEADS, P, window=window), batch, float16)


def test_a_wrong_efficient_kernel_is_not_used(backend, gpu, monkeypatch):
    op = torch_private.efficient_backward
    monkeypatch.setattr(torch_private, "efficient_backward", lambda *args, scale: op(*args))
    halfstep.set_backend("auto")
    with pytest.warns(RuntimeWarning, match="efficient attention kernels disagree"):
        assert route_of(backend, dtype=float32) is None
    check_mixer(backend, Attention(HEADS), batch_of(*BATCHES["ragged"], backend.device), float32)


def flash_never_causal(op, *args, **options):
    return op(*args[:8], False, *args[9:], **options)


def efficient_never_causal(op, *args, **options):
    return op(*args[:-1], False, **options)


def bias_gradient_transposed(op, *args, **options):
    *grads, grad_bias = op(*args, **options)
    return *grads, grad_bias.mT


@pytest.mark.parametrize(
    ("name", "fault", "kind", "dtype"),
    [
        ("flash_forward", flash_never_causal, "causal", float16),
        ("flash_backward", unwritten_rows, "cross", float16),
        ("flash_backward", another_mask, "cross", float16),
        ("efficient_forward", efficient_never_causal, "causal", float32),
        ("efficient_backward", bias_gradient_transposed, "biased", float16),
    ],
)
def test_each_kind_has_its_own_check(backend, ampere, monkeypatch, name, fault, kind, dtype):
    route = route_of(backend, dtype=dtype, p=P)  # the plain kind passes
    assert route is (FlashRoute if dtype is float16 else EfficientRoute)
    op = getattr(torch_private, name)
    monkeypatch.setattr(torch_private, name, lambda *args, **options: fault(op, *args, **options))
    halfstep.set_backend("auto")
    batch = cross_batch(*[(right_padded(70, 9), False)] * 2, backend.device)
    with pytest.warns(RuntimeWarning, match=f"{name.split('_')[0]} attention kernels disagree"):
        check_kind(backend, KINDS[kind]._replace(p=P), batch, dtype)


def test_where_the_kernels_align_causality(backend, ampere):
    """With two queries and three keys, flash's first query sees two keys, and the other's one."""
    query, value = backend.randn(2, 1, 8, dtype=float16), backend.randn(3, 1, 8, dtype=float16)
    inputs = query, torch.zeros_like(value), value
    starts = torch.tensor([[0, 2], [0, 3]], dtype=torch.int32, device=backend.device)
    flash = torch_private.flash_forward(*inputs, *starts, 2, 3, 0.0, True, False)[0]
    padded = (each[None].transpose(1, 2) for each in inputs)
    efficient = torch_private.efficient_forward(*padded, None, False, 0.0, True)[0]
    assert_agree([flash[0], efficient[0, :, 0]], [value[:2].double().mean(0), value[0]])


@pytest.mark.parametrize("dtype", [float16, float32])
def test_a_second_derivative_is_refused_as_by_sdpa(backend, dtype):
    batch = batch_of(*BATCHES["ragged"], backend.device)
    (qkv,) = leaves(inputs_for(backend, batch, dtype)[0])
    (grad,) = torch.autograd.grad(Attention(HEADS)(qkv, batch, None).sum(), qkv, create_graph=True)
    with pytest.raises(
        RuntimeError, match=r"derivative for .*attention_backward is not implemented"
    ):
        grad.sum().backward()


@pytest.mark.parametrize("dtype", [float16, float32])
def test_deterministic_algorithms(backend, dtype):
    batch = batch_of(right_padded(700, 9), False, backend.device)
    inputs = inputs_for(backend, batch, dtype)
    usual = both_passes(Attention(HEADS, P), batch, *inputs)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        first, second = (both_passes(Attention(HEADS, P), batch, *inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_agree(first, usual)


def test_what_flash_refuses(backend, ampere):
    """The facts that the route rests on, which the simulated device must share."""
    qkv = backend.randn(9, 2, 16, dtype=float16)
    starts = torch.tensor([0, 4, 9], dtype=torch.int32, device=backend.device)
    for operand, cu_seqlens, message in [
        (qkv.float(), starts, "fp16"),
        (qkv, starts.long(), "int32"),
        (qkv[..., ::2], starts, "contiguous last dimension"),
        (qkv[..., :12], starts, "multiple of 8"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch_private.flash_forward(*[operand] * 3, *[cu_seqlens] * 2, 5, 5, 0.0, False, False)
