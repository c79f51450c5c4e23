"""Causal, biased and cross-attention on a packed batch, and the same in float64."""

import itertools

import torch

from halfstep.models.layers.attention import Attention
from tests.models.attention_cases import HEAD_SIZE, HEADS, WIDTH, assert_agree, batch_of, seed_for
from tests.support.layouts import leaves

KINDS = {
    "causal": Attention(HEADS, causal=True),
    "biased": Attention(HEADS, biased=True),
    "causal and biased": Attention(HEADS, causal=True, biased=True),
    "cross": Attention(HEADS, cross=True),
}


def cross_batch(target, source, device):
    """Each side is a mask, and whether its padding is computed."""
    return batch_of(*target, device)._replace(source=batch_of(*source, device).packing)


def inputs_of(backend, attention, batch, dtype):
    """The mixer's input and its context, and then a gradient."""
    rows, length = batch.packing.rows, batch.packing.shape[1]
    inputs = [backend.randn(rows, WIDTH if attention.cross else 3 * WIDTH, dtype=dtype)]
    if attention.cross:
        inputs.append(backend.randn(batch.source.rows, 2 * WIDTH, dtype=dtype))
    if attention.biased:
        wide = torch.promote_types(dtype, torch.float32)
        inputs.append(backend.randn(HEADS, 2 * length - 1, dtype=wide))
    return inputs, backend.randn(rows, WIDTH, dtype=dtype)


def kept_weights(attention, batch, inputs):
    """[rows, heads, keys]: the dropout mask, read from the output where V is an identity matrix."""
    source, parts = batch.source if attention.cross else batch.packing, []
    key = torch.cat([torch.arange(count) for count in source.counts])
    for first in range(0, source.max_seqlen, HEAD_SIZE):
        zeros = [torch.zeros_like(each) for each in inputs]
        identity = key[:, None] == first + torch.arange(HEAD_SIZE)
        zeros[attention.cross][:, -WIDTH:] = identity.repeat(1, HEADS).to(zeros[0])
        inner, *context = leaves(*zeros)
        output = attention(inner, batch, seed_for(attention, batch), *context)
        parts.append(output.view(-1, HEADS, HEAD_SIZE).cpu() != 0)
    return torch.cat(parts, 2)


def exact_output(attention, batch, kept, inner, *context):
    packing, outputs = batch.packing, []
    source = batch.source if attention.cross else packing
    query, key, value = (
        part.unflatten(1, (HEADS, -1)).transpose(0, 1)
        for each in (inner, *context)[: 1 + attention.cross]
        for part in each.split(WIDTH, 1)
    )
    starts = (itertools.accumulate(each.counts, initial=0) for each in (packing, source))
    positions, length = packing.positions.cpu(), packing.shape[1]
    for count, keys, start, first in zip(packing.counts, source.keys, *starts, strict=False):
        rows, columns = slice(start, start + count), slice(first, first + keys)
        scores = query[:, rows] @ key[:, columns].mT * (attention.scale or HEAD_SIZE**-0.5)
        is_visible = torch.ones(count, keys, dtype=torch.bool)
        if not attention.cross:
            distance = positions[columns] - positions[rows, None]
            before, after = attention.window or (length, length)
            is_visible = (-before <= distance) & (distance <= (0 if attention.causal else after))
        if attention.biased:
            scores = scores + context[0][:, distance + length - 1]
        weights = scores.masked_fill(~is_visible, -1e300).softmax(-1) * is_visible
        if attention.p:
            weights = weights * kept[rows, :, :keys].transpose(0, 1) / (1 - attention.p)
        outputs.append((weights @ value[:, columns]).transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def exact_passes(attention, batch, inputs, grad):
    kept = kept_weights(attention, batch, inputs) if attention.p else None
    exact = leaves(*inputs, dtype=torch.float64)
    output = exact_output(attention, batch, kept, *(each.cpu() for each in exact))
    return output.detach(), *torch.autograd.grad(output, exact, grad.cpu().double())


def all_passes(attention, batch, inputs, grad):
    """The output and the gradients: through autograd, then by a bound mixer, then by its replay."""
    inner, *context = tensors = leaves(*inputs)
    output = attention(inner, batch, seed_for(attention, batch), *context)
    yield output, *torch.autograd.grad(output, tensors, grad)
    if bound := attention.bind(inputs[0][:0], batch):
        seed = seed_for(attention, batch)
        with torch.no_grad():
            output, saved = bound.forward(inner.clone(), seed, *context)
            grad_inner, _, *grad_context = bound.backward(saved, seed, grad, False)
        yield output, grad_inner, *grad_context
        output = bound.replay(inner, saved, seed, *context)
        yield output, *torch.autograd.grad(output, tensors, grad)


def check_kind(backend, attention, batch, dtype):
    inputs, grad = inputs_of(backend, attention, batch, dtype)
    expected = exact_passes(attention, batch, inputs, grad)
    for results in all_passes(attention, batch, inputs, grad):
        assert [each.dtype for each in results] == [dtype, *(each.dtype for each in inputs)]
        # A table's gradient is in fp32, but comes from scores' gradients in the inputs' dtype.
        assert_agree([each.to(dtype) for each in results], expected)
        assert not results[0].cpu()[~expected[0].any(1)].any()  # the rows that see no key
        if attention.cross:
            assert not results[2].cpu()[~expected[2].any(1)].any()  # and those that are none
