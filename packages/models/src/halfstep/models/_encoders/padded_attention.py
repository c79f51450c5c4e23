"""Attention on packed rows by torch's own ops, for what no kernel of ours is quicker at."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.dropout import keep_rule
from halfstep.core.tensors import needs_grad, widened, without_autocast
from halfstep.models._encoders.cpu_draws import cpu_draws
from halfstep.models._encoders.packing import Packing


def padded_attention(
    qkv: Tensor, packing: Packing, heads: int, p: float, is_eager: bool, dropped: Tensor | None
) -> Tensor:
    """The operands are those of ``ATTENTION``. Dropout draws from torch's generator.

    ``is_eager`` keeps to ops with a second derivative, like the library's attention of that name.
    On a CPU, ``dropped`` repeats the dropout of an earlier pass.
    """
    # With dropout the model is training, where one sequence's NaN spoils the whole step anyway.
    drops_on_cpu = qkv.is_cpu and p > 0
    grid = packing.shared_grid if drops_on_cpu else packing.grid
    with outside_modes(), without_autocast(qkv.device):
        padded = grid.packed.put_back(qkv).view(grid.lines, packing.longest, 3, heads, -1)
        parts = [part.transpose(1, 2) for part in padded.unbind(2)]
        if qkv.is_cpu:  # where fp32 is quicker
            parts = [widened(part.contiguous()) for part in parts]
        # On a CPU, torch's own is several times as slow with dropout.
        if drops_on_cpu or (is_eager and needs_grad(qkv)):
            output = _spelled_out(parts, grid.mask, p, dropped)
        else:
            query, key, value = parts
            output = F.scaled_dot_product_attention(query, key, value, grid.mask, p)
        rows = output.transpose(1, 2).to(qkv.dtype, memory_format=torch.contiguous_format)
        return grid.packed.take(rows.reshape(-1, qkv.shape[1] // 3))


def _spelled_out(
    parts: Sequence[Tensor], mask: Tensor | None, p: float, dropped: Tensor | None
) -> Tensor:
    query, key, value = parts
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf)
    weights = scores.softmax(-1)
    if not (p and weights.is_cpu):
        return F.dropout(weights, p) @ value
    least, scale = keep_rule(p)
    dropped = cpu_draws(scores.shape) < least if dropped is None else dropped
    return torch.matmul(weights.masked_fill(dropped, 0), value).mul_(scale)
