"""What fairseq's encoders and decoders compute before their first layer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fairseq import utils  # type: ignore[attr-defined]
from fairseq.modules import LearnedPositionalEmbedding, SinusoidalPositionalEmbedding
from torch import Tensor, nn

from halfstep.integrations.fairseq._known_code import is_known
from halfstep.models.layers import Linear, Norm
from halfstep.models.ops.add import dropout_add


class Lookup(NamedTuple):
    """A module that embeds tokens or their positions. Any but a plain table is called as it is."""

    module: Any
    is_table: bool

    @staticmethod
    def of(module: nn.Module) -> "Lookup":
        options = ("max_norm", "scale_grad_by_freq", "sparse")
        is_table = is_known(module, nn.Embedding, SinusoidalPositionalEmbedding)
        return Lookup(module, is_table and not any(getattr(module, o, None) for o in options))

    def __call__(self, tokens: Tensor, **arguments: Any) -> Tensor:
        module, indices = self.module, tokens
        is_fixed = type(module) is SinusoidalPositionalEmbedding
        # A fixed table that is too short grows in its own forward.
        is_short = is_fixed and module.padding_idx + tokens.shape[1] >= len(module.weights)
        if is_short or not self.is_table:
            return module(tokens, **arguments)  # type: ignore[no-any-return]
        if is_fixed or type(module) is LearnedPositionalEmbedding:
            indices = utils.make_positions(tokens, module.padding_idx)
        if is_fixed:
            return F.embedding(indices, module.weights.detach())
        table = module.weight
        if table.is_cpu and table.itemsize == 2 and table.requires_grad:
            # On a CPU, torch would sum the gradient of a common token in 16 bits.
            used, indices = indices.unique(return_inverse=True)
            rows = F.embedding(used, table, module.padding_idx).float()
            return F.embedding(indices, rows).to(table.dtype)
        return F.embedding(indices, table, module.padding_idx)


class Embedding(NamedTuple):
    """``dropout(norm(projection(scale * tokens) + positions))``, on the padded batch."""

    tokens: Lookup
    scale: float
    projection: Linear | None
    positions: Lookup | None
    norm: Norm | None
    p: float
    is_decoder: bool

    def __call__(self, tokens: Tensor) -> Tensor:
        tokens = tokens.contiguous()
        rows, scale = self.tokens(tokens).flatten(0, 1), self.scale
        if self.projection:
            rows, scale = self.projection(scale * rows), 1.0
        if self.positions:
            arguments = {"incremental_state": None} if self.is_decoder else {}
            positions = self.positions(tokens, **arguments).expand(*tokens.shape, -1)
            rows = torch.add(positions.flatten(0, 1), rows, alpha=scale)
        elif scale != 1:
            rows = scale * rows
        if self.norm:
            rows = self.norm(rows)
        if self.p:
            rows = dropout_add(
                rows, None, torch.randint(2**63 - 1, (1,), device=rows.device), self.p
            )
        return rows.view(*tokens.shape, -1)
