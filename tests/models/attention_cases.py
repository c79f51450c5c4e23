"""The attention mixer on a packed batch, and the same in float64."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from halfstep.models.layers.packing import Batch, Packing
from tests.models.op_reference import SEED, exact_attention, exact_rotary
from tests.support.layouts import leaves

HEADS, HEAD_SIZE, P = 2, 16, 0.25  # 16-bit draws give that rate exactly
WIDTH = HEADS * HEAD_SIZE


def right_padded(*lengths):
    return [[1] * length + [0] * (max(lengths) - length) for length in lengths]


# A mask, and whether its padding is computed.
BATCHES = {
    "short": ([[1] * 30, [0] * 21 + [1] * 9, [1, 0, 1] + [0] * 27], True),
    "full": (right_padded(128, 128), False),
    "ragged": (right_padded(131, 1, 70, 9), False),
    "left": ([[1] * 131, [0] * 100 + [1] * 31], False),
    "holes": ([[1, 1, 0] * 45, [0] * 9 + [1] * 20 + [0] * 100 + [1] * 6], False),
    "padding": ([*right_padded(150, 3), [0] * 90 + [1, 0, 1] * 20], True),
}


def batch_of(mask, with_padding, device, tables=None):
    """`tables` is how many sequences the rotary tables have."""
    is_real = torch.tensor(mask).bool()
    sequences, length = is_real.shape
    order = is_real.argsort(dim=1, descending=True, stable=True)
    is_computed = is_real.gather(1, order) | with_padding
    sources = (order + length * torch.arange(sequences)[:, None])[is_computed]
    counts, keys = is_computed.sum(1).tolist(), is_real.sum(1).tolist()
    packing = Packing((sequences, length), device, sources, counts, keys, None)
    if tables is None:
        return Batch(packing)
    angles = (7 * torch.rand(tables, length, HEAD_SIZE // 2)).repeat(1, 1, 2).to(device)
    return Batch(packing, {"local": (angles.cos(), angles.sin().bfloat16())})


def seed_for(attention, batch):
    """Also resets torch's generator, which the routes on torch's GPU kernels draw from."""
    torch.manual_seed(5)
    return torch.tensor([SEED], device=batch.packing.device) if attention.p else None


def both_passes(attention, batch, qkv, grad):
    """By the bound mixer if there is one, and else through autograd."""
    bound, seed = attention.bind(qkv[:0], batch), seed_for(attention, batch)
    if bound is None:
        return through_autograd(attention, batch, qkv, grad)
    output, saved = bound.forward(qkv.clone(), seed)
    grad_qkv, again = (bound.backward(saved, seed, grad.clone(), True)[0] for _ in range(2))
    torch.testing.assert_close(again, grad_qkv)  # backward left what was saved alone
    return output, grad_qkv


def through_autograd(attention, batch, qkv, grad):
    (qkv,) = leaves(qkv)
    output = attention(qkv, batch, seed_for(attention, batch))
    return output.detach(), *torch.autograd.grad(output, qkv, grad)


def kept_weights(attention, batch, like):
    """[rows, heads, keys]: the dropout mask, read from the output where V is an identity matrix."""
    packing, parts = batch.packing, []
    key = torch.cat([torch.arange(count) for count in packing.counts]).to(like.device)
    for first in range(0, packing.max_seqlen, HEAD_SIZE):
        qkv = like.new_zeros(packing.rows, 3, HEADS, HEAD_SIZE)
        qkv[:, 2] = key[:, None, None] == first + torch.arange(HEAD_SIZE, device=like.device)
        output = attention(*leaves(qkv.flatten(1)), batch, seed_for(attention, batch))
        parts.append(output.view(-1, HEADS, HEAD_SIZE).cpu() != 0)
    return torch.cat(parts, 2)


def exact_passes(attention, batch, qkv, grad):
    packing = batch.packing
    kept = kept_weights(attention, batch, qkv) if attention.p else None
    (exact,) = (rotated,) = leaves(qkv, dtype=torch.float64)
    if attention.rotary:
        tables = (t.cpu().double().expand(*packing.shape, -1) for t in batch.rotary["local"])
        rotated = exact_rotary(
            exact, *(t.flatten(0, 1)[packing.host_indices] for t in tables), 2 * HEADS
        )
    window = attention.window and (packing.positions.cpu(), *attention.window)
    sequences = [*zip(packing.counts, packing.keys, strict=True)]
    output = exact_attention(rotated, sequences, HEADS, attention.p, attention.scale, window, kept)
    return output.detach(), *torch.autograd.grad(output, exact, grad.cpu().double())


def inputs_for(backend, batch, dtype):
    return [backend.randn(batch.packing.rows, parts * WIDTH, dtype=dtype) for parts in (3, 1)]


def assert_agree(results, expected):
    """Each element within a few roundings of the largest."""
    for ours, theirs in zip(results, expected, strict=True):
        tolerance = max(1e-5, 2 * torch.finfo(ours.dtype).eps) * theirs.abs().max().item()
        ours, theirs = ours.detach().cpu().double(), theirs.cpu().double()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


class Sizes(TorchDispatchMode):
    """The bytes of every tensor that an op makes, and the most that were alive together."""

    def __init__(self):
        super().__init__()
        self.made, self.peak, self._alive = [], 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if not op.is_view:
            tensors = [*filter(torch.is_tensor, tree_leaves(results))]
            self.made += [each.nbytes for each in tensors]
            for storage in map(torch.Tensor.untyped_storage, tensors):
                self._alive[storage] = storage.nbytes()
            self.peak = max(self.peak, sum(self._alive.values()))
        return results


def check_mixer(backend, attention, batch, dtype):
    qkv, grad = inputs_for(backend, batch, dtype)
    results = both_passes(attention, batch, qkv, grad)
    assert [each.dtype for each in results] == [dtype] * 2
    expected = exact_passes(attention, batch, qkv, grad)
    assert_agree(results, expected)
    sees_none = ~expected[0].any(1)
    assert not any(each.cpu()[sees_none, :WIDTH].any() for each in results)
    assert_agree(through_autograd(attention, batch, qkv, grad), results)
