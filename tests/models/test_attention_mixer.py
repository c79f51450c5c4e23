"""The attention mixer, on whichever route each backend gives it."""

import pytest
import torch
from torch import bfloat16, float16, float32
from torch.nn.attention import SDPBackend, sdpa_kernel

from halfstep.models.layers.attention import Attention, cpu, cpu_flash
from tests.models.attention_cases import (
    BATCHES,
    HEADS,
    WIDTH,
    P,
    Sizes,
    assert_agree,
    batch_of,
    both_passes,
    check_mixer,
    exact_passes,
    inputs_for,
    kept_weights,
    right_padded,
    seed_for,
    through_autograd,
)
from tests.models.context_cases import KINDS, all_passes, check_kind, cross_batch, inputs_of
from tests.support.layouts import LAYOUTS, leaves, saved_for_backward


@pytest.mark.parametrize("window", [None, (11, 5)])
@pytest.mark.parametrize("name", BATCHES)
def test_batches(backend, name, window):
    batch = batch_of(*BATCHES[name], backend.device)
    check_mixer(backend, Attention(HEADS, window=window), batch, float16)
    if name == "short" or backend.name == "simd":
        backend.assert_ran("models/attention_forward", "models/attention_backward")


@pytest.mark.parametrize(
    ("name", "window", "dtype", "tables"),
    [
        ("short", (4, 0), bfloat16, 3),
        ("ragged", None, float16, 1),
        ("left", (64, 64), bfloat16, 2),
        ("padding", None, bfloat16, 1),
        ("padding", (7, 20), float32, 3),
        ("holes", (999, 0), float16, 1),
    ],
)
def test_dropout_with_rotary_positions_and_a_scale(backend, name, window, dtype, tables):
    batch = batch_of(*BATCHES[name], backend.device, tables)
    check_mixer(backend, Attention(HEADS, P, False, 0.2, window, "local"), batch, dtype)
    backend.assert_ran("models/rotary")


@pytest.mark.parametrize("window", [None, (64, 64)])
def test_several_blocks_of_queries_and_of_heads(backend, window, monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK_SCORES", 2**14)
    monkeypatch.setattr(cpu_flash, "_LEAST_KEYS", 999)
    batch = batch_of(right_padded(290, 200), True, backend.device)
    check_mixer(backend, Attention(HEADS, window=window), batch, float32)


def test_the_dropout_mask_is_random(backend, monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK_SCORES", 2**12)  # a block for each head
    batch = batch_of(right_padded(70, 70), False, backend.device)
    kept = kept_weights(Attention(HEADS, P), batch, backend.randn(1, dtype=float16))[..., :70]
    pairs = [kept[:70] & kept[70:], kept[:, 0] & kept[:, 1]]
    for events, share in [(kept, 1 - P), *((pair, (1 - P) ** 2) for pair in pairs)]:
        assert abs(events.double().mean() - share) < 0.025  # 5 standard errors of a pair's


@pytest.mark.parametrize("backend", ["torch", "simd"], indirect=True)
def test_a_cpu_draws_its_mask_from_the_seed_alone(backend):
    batch, attention = batch_of(*BATCHES["ragged"], backend.device), Attention(HEADS, P)
    qkv, _ = inputs_for(backend, batch, float32)
    state = torch.get_rng_state()
    seeds = 1, 1, 2, 2**32 + 1  # torch's own generator would ignore the high half
    first, again, *others = (attention(qkv, batch, torch.tensor([seed])) for seed in seeds)
    assert torch.equal(first, again)
    assert not any(torch.equal(first, other) for other in others)
    assert torch.equal(state, torch.get_rng_state())


def test_everything_dropped(backend):
    batch = batch_of(*BATCHES["ragged"], backend.device)
    results = both_passes(Attention(HEADS, 1.0), batch, *inputs_for(backend, batch, float16))
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_autocast(backend, layout):
    batch, attention = batch_of(right_padded(66, 9), False, backend.device), Attention(HEADS)
    inputs = [*map(LAYOUTS[layout], inputs_for(backend, batch, float16))]
    (qkv,), expected = leaves(inputs[0]), exact_passes(attention, batch, *inputs)
    with torch.autocast(backend.device.type, bfloat16):
        output = attention(qkv, batch, None)
        if attention.bind(qkv[:0], batch):  # autocast would round the backward of torch's own ops
            assert_agree(through_autograd(attention, batch, *inputs), expected)
    assert_agree([output, *torch.autograd.grad(output, qkv, inputs[1])], expected)


@pytest.mark.parametrize("how", ["create_graph", "is_grads_batched"])
@pytest.mark.parametrize(
    ("name", "window"), [("short", (3, 3)), ("ragged", None), ("padding", (9, 9))]
)
def test_a_backward_in_torchs_ops_drops_the_same(backend, name, window, how):
    batch = batch_of(*BATCHES[name], backend.device, 1)
    attention = Attention(HEADS, P, window=window, rotary="local")
    qkv, grad = inputs_for(backend, batch, float16)
    expected = both_passes(attention, batch, qkv, grad)
    (leaf,), seed = leaves(qkv), seed_for(attention, batch)
    outputs = [attention(leaf, batch, seed)]
    if bound := attention.bind(qkv[:0], batch):
        _, saved = bound.forward(qkv.clone(), seed_for(attention, batch))
        outputs.append(bound.replay(leaf, saved, seed))
    for output in outputs:
        upstream = grad[None] if how == "is_grads_batched" else grad
        (grad_qkv,) = torch.autograd.grad(output, leaf, upstream, **{how: True})
        assert_agree([output, grad_qkv.view_as(qkv)], expected)


@pytest.mark.parametrize("name", ["short", "padding"])
def test_eager_attention_has_a_second_derivative(backend, name):
    attention = Attention(HEADS, is_eager=True, window=(9, 9), rotary="local")

    def second_derivative(qkv, device):
        torch.manual_seed(1)
        batch = batch_of(*BATCHES[name], device, 1)
        loss = attention(qkv, batch, None).square().sum()
        (grad,) = torch.autograd.grad(loss, qkv, create_graph=True)
        return grad, torch.autograd.grad(grad, qkv, direction.to(qkv))[0]

    rows = torch.tensor(BATCHES[name][0]).numel()
    qkv, direction = backend.randn(2, rows, 3 * WIDTH)
    _, ours = second_derivative(*leaves(qkv), backend.device)
    steps = (qkv.double() + step * direction.double() for step in (1e-6, -1e-6))
    above, below = (second_derivative(*leaves(at), backend.device)[0].detach() for at in steps)
    assert_agree([ours], [(above - below) / 2e-6])


def sizes_at(backend, attention, length, with_padding):
    batch = batch_of(right_padded(length, length // 2), with_padding, backend.device)
    inputs = inputs_for(backend, batch, float16)
    with Sizes() as sizes:
        through_autograd(attention, batch, *inputs)
    return sizes.made


@pytest.mark.parametrize("with_padding", [False, True])
def test_a_windows_work_is_linear_in_the_length(backend, with_padding):
    attention = Attention(HEADS, P, window=(64, 64))
    short, long = (sum(sizes_at(backend, attention, n, with_padding)) for n in (512, 2048))
    assert long < 4.5 * short


@pytest.mark.parametrize("backend", ["torch", "simd"], indirect=True)
def test_full_attentions_memory_is_linear_on_a_cpu(backend):
    short, long = (max(sizes_at(backend, Attention(HEADS, P), n, False)) for n in (1024, 2048))
    assert long <= 2 * short
    batch = batch_of(right_padded(300), False, backend.device)
    (qkv,) = leaves(backend.randn(300, 3 * WIDTH))
    saved = saved_for_backward(lambda: Attention(HEADS, P)(qkv, batch, torch.tensor([1])))
    assert sum(each.nbytes for each in saved) < 1.1 * qkv.nbytes


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["biased", "cross"])
@pytest.mark.parametrize("backend", ["torch", "simd"], indirect=True)
def test_a_contexts_memory_is_linear_on_a_cpu(backend, kind):
    def largest(length):
        batch = cross_batch(*[(right_padded(length), False)] * 2, backend.device)
        inputs = inputs_of(backend, KINDS[kind], batch, float16)
        with Sizes() as sizes:
            next(all_passes(KINDS[kind], batch, *inputs))
        return max(sizes.made)

    assert largest(2048) <= 2 * largest(1024)


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_long_sequences_take_the_cpus_fused_kernel(backend, is_native, monkeypatch):
    monkeypatch.setattr(cpu_flash, "has_matrix_hardware", lambda dtype: is_native)
    monkeypatch.setattr(cpu_flash, "_LEAST_CAUSAL_KEYS", 32)
    holes = [[1, 1, 0] * 50, [0] * 70 + [1] * 80, [1, 0] * 3 + [0] * 144]
    batch = cross_batch((holes, False), (right_padded(600, 530, 9), True), backend.device)
    for attention in (Attention(HEADS), KINDS["causal"], KINDS["cross"]):
        like = torch.zeros(0, WIDTH if attention.cross else 3 * WIDTH, dtype=bfloat16)
        with sdpa_kernel(SDPBackend.MATH):
            assert type(attention._replace(scale=1.0).bind(like, batch)) is cpu.CpuRoute
        assert type(attention.bind(like, batch)) is cpu_flash.CpuFlashRoute
        check_kind(backend, attention, batch, bfloat16)


@pytest.mark.parametrize(
    ("attention", "change", "message"),
    [
        (Attention(5), None, "5 heads"),
        (Attention(HEADS, window=(-1, 3)), None, "window must not be negative"),
        (Attention(HEADS, rotary="local"), lambda table: table[:, 1:], "rotary tables must be"),
        (Attention(HEADS, rotary="local"), torch.Tensor.requires_grad_, "get no gradient"),
    ],
)
def test_bad_settings(attention, change, message):
    batch = batch_of(right_padded(5), False, torch.device("cpu"), 1)
    if change:
        batch.rotary["local"] = tuple(map(change, batch.rotary["local"]))
    with pytest.raises(ValueError, match=message):
        attention(torch.zeros(5, 3 * WIDTH), batch, None)
