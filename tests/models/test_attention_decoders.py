"""Attention as decoders use it: grouped queries, packed documents, and padding on the left."""

import contextlib

import pytest
import torch
from torch import bfloat16, float16, float32
from torch.nn.attention import SDPBackend, sdpa_kernel

from halfstep.models.layers.attention import Attention, cpu, cpu_flash
from halfstep.models.layers.attention.documents import BinnedRoute
from halfstep.models.layers.attention.flash import FlashRoute
from halfstep.models.layers.packing import Batch, Packing
from tests.models.attention_cases import (
    BATCHES,
    P,
    Sizes,
    assert_agree,
    batch_of,
    seed_for,
    through_autograd,
)
from tests.models.op_reference import check_grouped, exact_attention, exact_rotary, ungrouped
from tests.support.device_features import CudaFeatures
from tests.support.layouts import leaves, saved_for_backward

HEADS, KV_HEADS, SIZE = 4, 2, 16
CAUSAL = Attention(HEADS, causal=True, kv_heads=KV_HEADS)
SLIDING = CAUSAL._replace(window=(20, 0))
FULL = CAUSAL._replace(causal=False)

MASKS = {
    **BATCHES,
    # Padding is computed on the left alone, or on both sides.
    "early": ([[1] * 80, [0] * 71 + [1] * 9, [0] + [1] * 79], True),
    "sides": ([[1] * 70 + [0] * 10, [0] * 30 + [1] * 9 + [0] * 41], True),
}


def documents(*lengths):
    return dict(shape=(1, sum(lengths)), sources=None, counts=[*lengths], keys=[*lengths])


DOCUMENTS = {
    "brief": documents(30, 1, 9),
    "uneven": documents(3, 200, 1, 9, 17, 2),
    # Two rows, whose ends are left out.
    "rows": dict(documents(70, 5, 11, 3), shape=(2, 90), sources=[*range(75), *range(90, 104)]),
    # The second document has a hole and padding at its end, and the last has padding before it.
    "gaps": dict(
        shape=(2, 90),
        sources=[*range(30), *range(60, 85), *range(90, 160), *range(165, 170), 163],
        counts=[9, 46, 70, 6],
        keys=[9, 44, 70, 5],
    ),
}


def batch_for(name, device, size=SIZE):
    if isinstance(name, str) and name in MASKS:
        packing = batch_of(*MASKS[name], device).packing
    else:
        shape, sources, *sizes = (DOCUMENTS[name] if isinstance(name, str) else name).values()
        packing = Packing(shape, device, sources and torch.tensor(sources), *sizes, None)
    angles = (7 * torch.rand(*packing.shape, size // 2)).repeat(1, 1, 2).to(device)
    return Batch(packing, {"local": (angles.cos(), angles.sin())})


def inputs_for(backend, attention, batch, dtype, size=SIZE):
    heads = attention.heads + 2 * attention.kv_heads, attention.heads
    return [backend.randn(batch.packing.rows, count * size, dtype=dtype) for count in heads]


def kept_weights(attention, batch, like):
    """[rows, heads, keys]: the dropout mask, read from the output where V is an identity matrix."""
    key, parts = torch.cat([torch.arange(count) for count in batch.packing.counts]), []
    for first in range(0, batch.packing.max_seqlen, SIZE):
        identity = key[:, None] == first + torch.arange(SIZE)
        qkv = torch.zeros_like(like)
        qkv[:, -attention.kv_heads * SIZE :] = identity.repeat(1, attention.kv_heads).to(like)
        output = attention(*leaves(qkv), batch, seed_for(attention, batch))
        parts.append(output.view(len(like), -1, SIZE).cpu() != 0)
    return torch.cat(parts, 2)


def exact_output(attention, batch, qkv, kept=None):
    packing, heads = batch.packing, attention.heads
    qkv = ungrouped(qkv, heads, attention.kv_heads)
    if attention.rotary:
        tables = (t.cpu().double().flatten(0, 1) for t in batch.rotary["local"])
        qkv = exact_rotary(qkv, *(t[packing.host_indices] for t in tables), 2 * heads)
    before, after = attention.window or (packing.size, packing.size)
    window = packing.positions.cpu(), before, 0 if attention.causal else after
    sequences = [*zip(packing.counts, packing.keys, strict=True)]
    return exact_attention(qkv, sequences, heads, attention.p, attention.scale, window, kept)


def check(backend, attention, name, dtype, size=SIZE):
    """Through autograd, then bound, then by a replay. Returns the bound route."""
    batch = batch_for(name, backend.device, size)
    qkv, grad = inputs_for(backend, attention, batch, dtype, size)
    (exact,), (leaf,) = leaves(qkv, dtype=torch.float64), leaves(qkv)
    output = exact_output(
        attention, batch, exact, kept_weights(attention, batch, qkv) if attention.p else None
    )
    expected = output.detach(), *torch.autograd.grad(output, exact, grad.cpu().double())

    output = attention(leaf, batch, seed_for(attention, batch))
    passes = [(output, *torch.autograd.grad(output, leaf, grad))]
    if bound := attention.bind(qkv[:0], batch):
        seed = seed_for(attention, batch)
        with torch.no_grad():
            output, saved = bound.forward(qkv.clone(), seed)
            passes.append((output, bound.backward(saved, seed, grad, False)[0]))
        output = bound.replay(leaf, saved, seed)
        passes.append((output, *torch.autograd.grad(output, leaf, grad)))
    for results in passes:
        assert [each.dtype for each in results] == [dtype] * 2
        assert_agree(results, expected)
        sees_none = ~(expected[0].any(1) | expected[1].any(1))
        assert not any(each.cpu()[sees_none].any() for each in results)
    return bound


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


@pytest.mark.parametrize(
    ("attention", "name", "dtype"),
    [
        (CAUSAL._replace(p=P, scale=0.2, rotary="local"), "short", float16),
        (SLIDING._replace(kv_heads=1, rotary="local"), "brief", float16),
        (CAUSAL, "early", float16),
        (SLIDING, "early", bfloat16),
        (CAUSAL, "sides", float16),
        (CAUSAL._replace(rotary="local"), "uneven", float32),
        (SLIDING._replace(rotary="local"), "gaps", float16),
        (CAUSAL._replace(kv_heads=HEADS), "rows", float16),
        (FULL._replace(is_eager=True), "uneven", float16),
        (CAUSAL._replace(is_eager=True), "sides", float32),
        slow(SLIDING._replace(p=P, rotary="local"), "uneven", float32),
        slow(FULL._replace(p=P, is_eager=True), "uneven", float32),
        slow(CAUSAL._replace(p=P), "early", bfloat16),
        slow(CAUSAL, "padding", float32),
        slow(CAUSAL, "gaps", float32),
        slow(SLIDING, "holes", float16),
        slow(SLIDING, "sides", float32),
        slow(FULL, "ragged", float16),
    ],
)
def test_against_float64(backend, attention, name, dtype):
    check(backend, attention, name, dtype)
    if name in ("short", "brief") or backend.name == "simd":
        backend.assert_ran("models/attention_forward", "models/attention_backward")


def test_the_op_rounds_a_groups_sum_once(backend):
    check_grouped(backend, [(35, 33), (1, 1)], 6, 2, 12, bfloat16)
    backend.assert_ran("models/attention_forward", "models/attention_backward")


@pytest.mark.parametrize("size", [slow(64), 128, 256])
def test_head_sizes(backend, size):
    bound = check(backend, CAUSAL._replace(heads=2, kv_heads=1), "brief", bfloat16, size)
    if size < 256 or backend.name == "simd":
        backend.assert_ran("models/attention_forward", "models/attention_backward")
    elif backend.name == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
        assert type(bound) is FlashRoute


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_the_cpus_fused_kernel(backend, is_native, monkeypatch):
    monkeypatch.setattr(cpu_flash, "has_matrix_hardware", lambda dtype: is_native)
    monkeypatch.setattr(cpu_flash, "_LEAST_CAUSAL_KEYS", 32)
    for attention, name in [(CAUSAL, "early"), (CAUSAL, "uneven"), (FULL, "padding")]:
        assert type(check(backend, attention, name, bfloat16)) is cpu_flash.CpuFlashRoute


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_several_blocks_of_key_heads(backend, monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK_SCORES", 2**12)
    with sdpa_kernel(SDPBackend.MATH):
        for attention in (CAUSAL, FULL._replace(p=P)):
            assert type(check(backend, attention, "gaps", float32)) is cpu.CpuRoute


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
def test_a_groups_sum_does_not_depend_on_the_threads(backend):
    batch, results = batch_for(documents(200, 90), backend.device), []
    qkv, grad = inputs_for(backend, attention := CAUSAL._replace(heads=6), batch, float32)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        for threads in (1, 4):
            torch.set_num_threads(threads)
            (leaf,) = leaves(qkv)
            results += torch.autograd.grad(attention(leaf, batch, None), leaf, grad)
    assert torch.equal(*results)
    backend.assert_ran("models/attention_backward")


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_the_routes_on_a_gpu_never_wait(backend):
    has_flash = torch.cuda.get_device_capability() >= (8, 0)
    cases = [
        (each, name, float16, FlashRoute)
        for each in (CAUSAL, SLIDING)
        for name in ("early", "uneven")
    ]
    for attention, name, dtype, route in [
        *cases * has_flash,
        (CAUSAL, "uneven", float32, BinnedRoute),
    ]:
        batch = batch_for(name, backend.device)
        qkv, grad = inputs_for(backend, attention, batch, dtype)
        with CudaFeatures().forbid_syncs(), torch.no_grad():
            bound = attention.bind(qkv[:0], batch)
            bound.backward(bound.forward(qkv, None)[1], None, grad, False)
        assert type(bound) is route


def test_a_second_derivative(backend):
    attention = CAUSAL._replace(is_eager=True, rotary="local")
    batch = batch_for("rows", backend.device)
    qkv, _ = inputs_for(backend, attention, batch, float32)

    def second(output, qkv):
        (grad,) = torch.autograd.grad(output.square().sum(), qkv, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), qkv)

    (leaf,), (exact,) = leaves(qkv), leaves(qkv, dtype=torch.float64)
    expected = second(exact_output(attention, batch, exact), exact)
    assert_agree(second(attention(leaf, batch, None), leaf), expected)


@pytest.mark.parametrize("dtype", [float16, float32])
@pytest.mark.parametrize("backend", ["torch", "simd", "cuda"], indirect=True)
def test_no_copies_of_keys_are_saved(backend, dtype):
    attention, batch = CAUSAL._replace(heads=8, kv_heads=1), batch_for("early", backend.device)
    qkv, grad = leaves(*inputs_for(backend, attention, batch, dtype))
    saved = saved_for_backward(lambda: attention(qkv, batch, None))
    assert sum(each.nbytes for each in saved) < qkv.nbytes + 1.5 * grad.nbytes


def sizes_of(backend, attention, packing, dtype):
    """Of the tensors that planning and both passes make."""
    batch = batch_for(packing, backend.device)
    qkv, grad = inputs_for(backend, attention, batch, dtype)
    with Sizes() as sizes:
        through_autograd(attention, batch, qkv, grad)
    return sizes


@pytest.mark.extended
@pytest.mark.parametrize("attention", [CAUSAL, FULL._replace(is_eager=True)])
def test_short_documents_are_not_padded_to_a_long_one(backend, attention):
    long, short = [260], [65, *[9] * 12]  # neither fits the CUDA kernel
    first, second, both = (
        sum(sizes_of(backend, attention, documents(*each), float32).made)
        for each in (long, short, long + short)
    )
    assert both < 2.5 * (first + second)


def peaks_at(backend, attention, padding, lengths):
    packings = (dict(documents(n), keys=[n - padding]) for n in lengths)
    attention = attention._replace(heads=2, kv_heads=1)
    return [sizes_of(backend, attention, each, float16).peak for each in packings]


@pytest.mark.extended
@pytest.mark.parametrize(("attention", "padding"), [(CAUSAL, 0), (CAUSAL, 9), (SLIDING, 0)])
@pytest.mark.parametrize("backend", ["torch", "simd"], indirect=True)
def test_memory_is_linear_up_to_8192_tokens(backend, attention, padding):
    short, long = peaks_at(backend, attention, padding, (2048, 8192))
    assert long < 4.2 * short
    backend.assert_ran("models/attention_forward", "models/attention_backward")


@pytest.mark.extended
@pytest.mark.parametrize(("attention", "padding"), [(CAUSAL, 0), (CAUSAL, 9), (SLIDING, 9)])
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_no_mask_on_a_gpu_is_square(backend, attention, padding):
    short, long = peaks_at(backend, attention, padding, (512, 2048))
    assert long < 4.2 * short


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(kv_heads=3), "kv_heads must divide the 4 heads"),
        (dict(kv_heads=0), "kv_heads must divide"),
        (dict(kv_heads=1), "128 features"),
        *(
            ({"kv_heads": 2, kind: True}, "no grouped")
            for kind in ("cross", "biased", "disentangled")
        ),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        Attention(HEADS, **options)(
            torch.zeros(40, 128), batch_for("brief", torch.device("cpu")), None
        )
