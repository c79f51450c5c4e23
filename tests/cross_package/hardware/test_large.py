"""Over 2^31 elements, the end of a tensor gets the result that it would get alone."""

import pytest
import torch
from torch import nn

from halfstep.amp import MixedPrecision
from halfstep.models.layers.activation import Activation
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.residual import AddNorm, PreNorm
from halfstep.models.ops.attention import ATTENTION, AttentionOperands
from halfstep.models.ops.rotary import ROTARY, RotaryOperands
from halfstep.normalization import layer_norm
from halfstep.optimizers import FusedAdam
from halfstep.xentropy import cross_entropy
from tools.simulated_cuda import is_simulated

TAIL = 2**15  # also how far the size goes past 2^31


@pytest.fixture(params=[2**17, pytest.param(2**31, marks=pytest.mark.slow)])
def size_for(request, backend):
    """The number of elements, given the bytes that a test needs for each."""

    def size(bytes_per_element):
        if request.param == 2**31:
            if backend.name != "cuda" or is_simulated():
                pytest.skip("too slow to emulate")
            torch.cuda.empty_cache()
            needed, free = bytes_per_element * 2**31, torch.cuda.mem_get_info()[0]
            if free < 1.1 * needed:
                pytest.skip(f"needs {needed >> 30} GiB of GPU memory; {free >> 30} are free")
        return request.param + TAIL

    return size


def randn(backend, *shape, dtype=torch.float16):
    return torch.randn(shape, device=backend.device, dtype=dtype)


@pytest.mark.parametrize("width", [4096, 40001])
def test_layer_norm(backend, size_for, width):
    rows = size_for(8) // width + 2
    input, grad = randn(backend, rows, width), randn(backend, rows, width)
    weight = randn(backend, width).requires_grad_()

    def last_row(input, grad):
        output = layer_norm(input.requires_grad_(), (width,), weight)
        input_grad, _ = torch.autograd.grad(output, (input, weight), grad)
        return torch.stack([output.detach()[-1], input_grad[-1]])

    alone = last_row(input[-1:].clone(), grad[-1:].clone())
    assert torch.equal(last_row(input, grad), alone)


def test_cross_entropy(backend, size_for):
    classes = 32000  # all rows start alike modulo 16 bytes, so they are summed in one order
    rows = size_for(4) // classes + 2
    logits = randn(backend, rows, classes)
    target = torch.randint(classes, (rows,), device=backend.device)

    def last_row(logits, target):
        losses = cross_entropy(logits.requires_grad_(), target, reduction="none")
        (grad,) = torch.autograd.grad(losses.sum(), logits)
        return torch.cat([losses.detach()[-1:], grad[-1].float()])

    alone = last_row(logits[-1:].clone(), target[-1:].clone())
    assert torch.equal(last_row(logits, target), alone)


def test_gradient_norm_and_adam(backend, size_for):
    size = size_for(16)
    start, grad = randn(backend, TAIL), randn(backend, TAIL)

    def step(size):
        model = nn.ParameterList([torch.zeros(size, device=backend.device, dtype=torch.float16)])
        (weight,) = model
        weight.data[-TAIL:] = start
        optimizer = FusedAdam([weight], lr=0.1, master_weights=False)
        mp = MixedPrecision(model, optimizer, "O3", loss_scale=1.0)
        weight.grad = torch.zeros_like(weight)
        weight.grad[-TAIL:] = grad
        norm = mp.step().grad_norm
        assert not weight[:TAIL].any() or size == TAIL
        return norm, weight.detach()[-TAIL:].clone()

    (norm, tail), (_, alone) = step(size), step(TAIL)
    assert norm.item() == pytest.approx(grad.double().norm().item(), rel=1e-6)
    assert not torch.equal(alone, start)
    assert torch.equal(tail, alone)


@pytest.mark.parametrize("gated", [False, True])
def test_activation(backend, size_for, gated):
    inner = randn(backend, size_for(8) // 4096, 4096)
    bound = Activation("silu", gated).bind(inner[:0], None)

    def last_row(inner):
        output, saved = bound.forward(inner, None)
        last = output[-1].clone()
        return last, *(each[-1] for each in bound.backward(saved, None, output, True))

    torch.testing.assert_close(last_row(inner), last_row(inner[-1:].clone()))
    backend.assert_ran("models/activation")


def test_residual_sums(backend, size_for):
    rows, weights = randn(backend, size_for(10) // 4096, 4096), [randn(backend, 4096)]
    add = AddNorm(0.0, None).bind(rows[:0], rows[:0])
    norm = PreNorm(0.0, Norm(*weights, None, 1e-5)).bind(rows[:0], rows[:0], rows.dtype)

    def last_row(rows):
        added = add.forward(rows, rows, (), None)[0][-1].clone()
        normed, total, saved = norm.forward(rows, rows, weights, None)
        grad, *_ = norm.backward(saved, weights, None, rows, rows, [True])
        return added, normed[-1], total[-1], grad[-1]

    torch.testing.assert_close(last_row(rows), last_row(rows[-1:].clone()))
    backend.assert_ran("models/dropout_add", "normalization/backward")


def test_rotary_and_windowed_attention(backend, size_for):
    length, heads, size = 16, 4, 64
    rows = (size_for(16) // (3 * heads * size * length) + 2) * length
    qkv, grad = randn(backend, rows, 3 * heads * size), randn(backend, rows, heads * size)
    tables = randn(backend, 2, length, size, dtype=torch.float32).sin()

    def last_sequence(qkv, grad):
        row = torch.arange(len(qkv), device=qkv.device)
        spans = torch.nn.functional.pad(row[::length, None], (0, 2), value=length)
        rotated = ROTARY(RotaryOperands(qkv.requires_grad_(), *tables, row % length, 2 * heads))
        sizes = heads, length
        operands = AttentionOperands(rotated, None, spans, None, *sizes, 0.0, 0.1, row % length, 3)
        output = ATTENTION(operands)
        (grad_qkv,) = torch.autograd.grad(output, qkv, grad)
        return torch.cat([output.detach()[-length:], grad_qkv[-length:]], 1)

    alone = last_sequence(qkv[-length:].clone(), grad[-length:].clone())
    assert torch.equal(last_sequence(qkv, grad), alone)
    backend.assert_ran("models/rotary", "models/attention_backward")
