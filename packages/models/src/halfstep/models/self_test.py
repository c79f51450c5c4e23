"""For ``halfstep doctor``: the ops of a fused layer in fp16, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.doctor.self_testing import Pairs, both_passes, fp16_values, in_float64
from halfstep.models.layers.activation import Activation
from halfstep.models.layers.head_norms import HeadNorms
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.residual import PreNorm
from halfstep.models.ops.add import dropout_add
from halfstep.models.ops.attention import ATTENTION, AttentionOperands
from halfstep.models.ops.column_sums import column_sums
from halfstep.models.ops.rotary import ROTARY, RotaryOperands
from halfstep.models.ops.rows import take_rows

__all__ = ["run"]

_ROWS, _HEADS, _HEAD_SIZE = 9, 2, 16
_WIDTH = _HEADS * _HEAD_SIZE


def run(device: torch.device) -> Pairs:
    matrix = fp16_values(device, _ROWS, 200)
    sums: Any = column_sums(matrix)[0]
    pairs = [*_mixers(device), *_cross_attention(device), *_biased_attention(device)]
    pairs += _grouped_attention(device)
    return [*pairs, *_pre_norm(device), (sums, in_float64(matrix).sum(0))]


def _operands(qkv: Tensor, context: Tensor | None) -> AttentionOperands:
    spans = torch.tensor([[0, _ROWS, _ROWS]], device=qkv.device)
    return AttentionOperands(qkv, context, spans, None, _HEADS, _ROWS, 0.0, _HEAD_SIZE**-0.5)


def _attend(*matrices: Tensor, mask: Tensor | None = None) -> Tensor:
    """torch's attention. The matrices' columns are the queries, the keys and the values."""
    parts = [part for matrix in matrices for part in matrix.split(_WIDTH, 1)]
    q, k, v = (part.unflatten(1, (_HEADS, _HEAD_SIZE)).transpose(0, 1) for part in parts)
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).flatten(1)


def _mixers(device: torch.device) -> Pairs:
    seed = torch.ones(1, dtype=torch.int64, device=device)
    backwards = torch.arange(_ROWS, device=device).flip(0)
    width = 3 * _WIDTH
    # Turning all queries and keys by one angle changes no score.
    angles = torch.ones(_ROWS, _HEAD_SIZE, device=device)

    def fused(input: Tensor, residual: Tensor) -> Tensor:
        # This rate rounds to 0, so the mask is drawn and keeps everything.
        qkv = dropout_add(Activation("gelu")(input), residual, seed, 1e-9)
        qkv = take_rows(qkv, backwards, backwards)
        qkv = ROTARY(RotaryOperands(qkv, angles.cos(), angles.sin(), backwards, 2 * _HEADS))
        return ATTENTION(_operands(qkv, None))

    def plain(input: Tensor, residual: Tensor) -> Tensor:
        return _attend((F.gelu(input) + residual).flip(0))

    inputs = [fp16_values(device, _ROWS, width), fp16_values(device, _ROWS, width, seed=1)]
    return both_passes(fused, plain, inputs)


def _cross_attention(device: torch.device) -> Pairs:
    keys = 13
    spans = torch.tensor([[0, keys, keys]], device=device)

    def fused(q: Tensor, kv: Tensor) -> Tensor:
        return ATTENTION(_operands(q, kv)._replace(source_spans=spans, max_source_keys=keys))

    inputs = [fp16_values(device, _ROWS, _WIDTH), fp16_values(device, keys, 2 * _WIDTH, seed=1)]
    return both_passes(fused, _attend, inputs)


def _biased_attention(device: torch.device) -> Pairs:
    """Causal, with a relative-position bias."""

    def fused(qkv: Tensor, table: Tensor) -> Tensor:
        positions = torch.arange(_ROWS, device=device)
        return ATTENTION(_operands(qkv, table.float())._replace(positions=positions, before=_ROWS))

    def plain(qkv: Tensor, table: Tensor) -> Tensor:
        positions = torch.arange(_ROWS, device=qkv.device)
        distance = positions - positions[:, None]
        bias = table[:, distance + _ROWS - 1]
        return _attend(qkv, mask=bias.masked_fill(distance > 0, -torch.inf))

    table = fp16_values(device, _HEADS, 2 * _ROWS - 1, seed=1)
    return both_passes(fused, plain, [fp16_values(device, _ROWS, 3 * _WIDTH), table])


def _grouped_attention(device: torch.device) -> Pairs:
    """All heads share one key and one value, and the queries and the key have norms."""

    def fused(qkv: Tensor, weight: Tensor) -> Tensor:
        norm = Norm(weight, None, 1e-6, centered=False)
        return ATTENTION(
            _operands(HeadNorms(norm, norm, _HEADS, 1)(qkv), None)._replace(kv_heads=1)
        )

    def plain(qkv: Tensor, weight: Tensor) -> Tensor:
        *heads, value = qkv.chunk(_HEADS + 2, 1)
        *queries, key = (F.rms_norm(head, (_HEAD_SIZE,), weight, 1e-6) for head in heads)
        return _attend(torch.cat([*queries, *[key] * _HEADS, *[value] * _HEADS], 1))

    qkv = fp16_values(device, _ROWS, _WIDTH + 2 * _HEAD_SIZE)
    return both_passes(fused, plain, [qkv, fp16_values(device, _HEAD_SIZE, seed=1)])


def _pre_norm(device: torch.device) -> Pairs:
    """An fp16 branch and an fp32 stream, as under autocast."""
    branch, grad, stream, direct = (fp16_values(device, _ROWS, 200, seed=i) for i in range(4))
    stream, direct, weight = stream.float(), direct.float(), fp16_values(device, 200).float()
    bound = PreNorm(0.0, Norm(weight, None, 1e-5)).bind(branch, stream, torch.float16)
    assert bound is not None
    *outputs, saved = bound.forward(branch, stream, [weight], None)
    grads = bound.backward(saved, [weight], None, grad, direct, [True])

    with torch.enable_grad():
        inputs = [in_float64(each).requires_grad_() for each in (branch, stream, weight)]
        total = inputs[0] + inputs[1]
        exact = F.layer_norm(total, (200,), inputs[2]), total
    exact_grads = torch.autograd.grad(exact, inputs, (in_float64(grad), in_float64(direct)))
    return list(zip((*outputs, *grads), (*exact, *exact_grads), strict=True))
