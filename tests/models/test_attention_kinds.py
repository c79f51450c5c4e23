"""Causal, biased and cross-attention, on whichever route each backend gives them."""

import pytest
import torch
from torch import bfloat16, float16, float32

from halfstep.models.layers.attention import Attention, cpu
from tests.models.attention_cases import (
    BATCHES,
    HEADS,
    WIDTH,
    P,
    assert_agree,
    batch_of,
    right_padded,
    seed_for,
)
from tests.models.context_cases import (
    KINDS,
    all_passes,
    check_kind,
    cross_batch,
    exact_output,
    exact_passes,
    inputs_of,
)
from tests.support.layouts import LAYOUTS, leaves

WITH_CONTEXT = ["causal and biased", "cross"]
# Too long for the CUDA kernel, with a hole, left padding, and padding that is computed.
LONGER = [[1] * 70, [0] * 60 + [1, 0] * 5], True
MASKS = {**BATCHES, "longer": LONGER, "right": (right_padded(70, 3), True)}


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def batch_for(backend, name="longer", source="right"):
    return cross_batch(MASKS[name], MASKS[source], backend.device)


@pytest.mark.parametrize("kind", ["causal", "biased", "causal and biased"])
@pytest.mark.parametrize("name", ["longer", "right", *map(extended, BATCHES)])
def test_batches(backend, name, kind):
    check_kind(backend, KINDS[kind], batch_for(backend, name), float16)


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("short", "padding"),
        ("padding", "short"),
        extended("left", "holes"),
        extended("full", "full"),
        extended("ragged", "ragged"),
    ],
)
def test_cross_attention(backend, target, source):
    check_kind(backend, KINDS["cross"], batch_for(backend, target, source), float16)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [bfloat16, extended(float32)])
def test_every_pass_drops_the_same(backend, kind, dtype):
    check_kind(backend, KINDS[kind]._replace(p=P), batch_for(backend), dtype)


@pytest.mark.extended
def test_causal_dropout_with_no_computed_padding(backend):
    batch = batch_of(LONGER[0], False, backend.device)
    check_kind(backend, KINDS["causal"]._replace(p=P), batch, bfloat16)


@pytest.mark.extended
@pytest.mark.parametrize("kind", KINDS)
def test_several_blocks_of_queries_and_of_heads(backend, kind, monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK_SCORES", 2**12)
    batch = cross_batch((right_padded(140, 135), True), LONGER, backend.device)
    check_kind(backend, KINDS[kind], batch, float32)


@pytest.mark.parametrize("causal", [False, extended(True)])
def test_a_bias_under_a_window(backend, causal):
    attention = Attention(HEADS, window=(11, 5), causal=causal, biased=True)
    check_kind(backend, attention, batch_of(*BATCHES["holes"], backend.device), float32)


@pytest.mark.parametrize("kind", WITH_CONTEXT)
def test_large_scores_with_no_scale(backend, kind):
    """As in T5. Their exponentials overflow fp32."""
    attention, batch = KINDS[kind]._replace(scale=1.0), batch_for(backend)
    inputs, grad = inputs_of(backend, attention, batch, bfloat16)
    inputs = [(3 * each).round() for each in inputs]  # so the scores are exact in 16 bits too
    expected = exact_passes(attention, batch, inputs, grad)
    for results in all_passes(attention, batch, inputs, grad):
        assert_agree([each.bfloat16() for each in results], expected)


def test_a_tables_gradient_is_summed_in_fp32(backend):
    attention, batch = KINDS["biased"], batch_of(right_padded(*[66] * 4), False, backend.device)
    (qkv, table), grad = inputs_of(backend, attention, batch, float16)
    # Every query wants more of the next key's value, so that diagonal's terms have one sign.
    qkv[:, : 2 * WIDTH], table[:, 66] = 0, 4
    grad = 1000 * qkv[:, -WIDTH:].roll(-1, 0)
    expected = exact_passes(attention, batch, [qkv, table], grad)[2]
    assert expected.max() > 4 * torch.finfo(float16).max
    first, again = ([*all_passes(attention, batch, [qkv, table], grad)] for _ in range(2))
    for results, repeated in zip(first, again, strict=True):
        assert_agree([(results[2] / 1000).half()], [expected / 1000])
        assert torch.equal(results[2], repeated[2])


@pytest.mark.parametrize("kind", WITH_CONTEXT)
@pytest.mark.parametrize("trained", [0, 1])
def test_one_input_is_frozen(backend, kind, trained):
    attention, batch = KINDS[kind], batch_for(backend)
    inputs, grad = inputs_of(backend, attention, batch, float32)
    expected = exact_passes(attention, batch, inputs, grad)[1 + trained]
    inputs[trained].requires_grad_()
    attention(inputs[0], batch, None, inputs[1]).backward(grad)
    assert_agree([inputs[trained].grad], [expected])
    if attention.biased and not trained and (bound := attention.bind(inputs[0][:0], batch)):
        with torch.no_grad():
            _, saved = bound.forward(inputs[0], None, inputs[1])
            assert bound.backward(saved, None, grad, False)[2] is None


@pytest.mark.parametrize("kind", WITH_CONTEXT)
def test_inference_and_any_layout(backend, kind):
    attention, batch = KINDS[kind], batch_for(backend)
    inputs, _ = inputs_of(backend, attention, batch, float16)
    for layout in LAYOUTS.values():
        with torch.inference_mode(), torch.autocast(backend.device.type, bfloat16):
            inner, context = (layout(each.clone()) for each in inputs)
            output = attention(inner, batch, None, context)
            exact = (each.cpu().double() for each in (inner, context))
            assert_agree([output], [exact_output(attention, batch, None, *exact)])


@pytest.mark.parametrize("kind", WITH_CONTEXT)
@pytest.mark.parametrize("how", ["create_graph", extended("is_grads_batched")])
def test_a_backward_in_torchs_ops_drops_the_same(backend, kind, how):
    attention, batch = KINDS[kind]._replace(p=P), batch_for(backend)
    inputs, grad = inputs_of(backend, attention, batch, float16)
    expected, tensors = next(all_passes(attention, batch, inputs, grad))[1:], leaves(*inputs)
    output = attention(tensors[0], batch, seed_for(attention, batch), tensors[1])
    upstream = grad[None] if how == "is_grads_batched" else grad
    grads = torch.autograd.grad(output, tensors, upstream, **{how: True})
    assert_agree([a.view_as(b).half() for a, b in zip(grads, inputs, strict=True)], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_eager_attention_has_a_second_derivative(backend, kind):
    attention = KINDS[kind]._replace(is_eager=True)
    batch = cross_batch(LONGER, BATCHES["left"], backend.device)
    inputs, _ = inputs_of(backend, attention, batch, float32)

    def second_derivatives(output, tensors):
        grads = torch.autograd.grad(output.square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), tensors)

    ours, exact = leaves(*inputs), leaves(*inputs, dtype=torch.float64)
    results = second_derivatives(attention(ours[0], batch, None, *ours[1:]), ours)
    assert_agree(results, second_derivatives(exact_output(attention, batch, None, *exact), exact))


def test_each_source_gets_its_own_plan(backend):
    batch = batch_for(backend)
    for source in (right_padded(70, 3), right_padded(3, 70)):
        packing = batch_of(source, False, backend.device).packing
        check_kind(backend, KINDS["cross"], batch._replace(source=packing), float16)


@pytest.mark.parametrize("kind", WITH_CONTEXT)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda context: [context[1:]], ValueError, r"must be \[\d+, \d+\], got"),
        (lambda context: [context[None]], ValueError, r"must be \[\d+, \d+\], got"),
        (lambda context: [context.half()], TypeError, "must be torch.float32, got torch.float16"),
        (lambda context: [context.to("meta")], ValueError, "must be on .*, got meta"),
        (lambda context: [], TypeError, "takes 1 context tensors, got 0"),
    ],
)
def test_a_wrong_context(backend, kind, change, error, message):
    batch = batch_for(backend)
    (inner, context), _ = inputs_of(backend, KINDS[kind], batch, float32)
    with pytest.raises(error, match=message):
        KINDS[kind](inner, batch, None, *change(context))


@pytest.mark.parametrize(
    ("options", "lengths", "message"),
    [
        (dict(causal=True), [3], "takes no window"),
        (dict(biased=True), [3], "takes no window"),
        (dict(heads=5), [3], "no queries of 5 heads"),
        ({}, [3, 3], "the source has 2 sequences, but the target has 1"),
        ({}, None, "needs a batch with a source"),
    ],
)
def test_bad_settings_of_cross_attention(options, lengths, message):
    batch = batch_of(right_padded(5), False, device := torch.device("cpu"))
    if lengths:
        batch = batch._replace(source=batch_of(right_padded(*lengths), False, device).packing)
    with pytest.raises(ValueError, match=message):
        KINDS["cross"]._replace(**options).bind(torch.zeros(0, WIDTH), batch)
