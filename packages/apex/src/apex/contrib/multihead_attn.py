"""Apex's attention modules, on ``scaled_dot_product_attention``.

Tensors are time x batch x channel. The rows of a joint projection are ordered by head and then by
query, key and value, so these weights are not interchangeable with ``nn.MultiheadAttention``'s.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._absent import explain_missing
from apex.normalization import FusedLayerNorm
from halfstep.core.checks import check_float, check_number
from halfstep.normalization import layer_norm

__all__ = ["EncdecMultiheadAttn", "SelfMultiheadAttn"]
__getattr__ = explain_missing(__name__)


class _MultiheadAttn(nn.Module):
    """The part that both modules share. A subclass defines the input projections."""

    out_proj_weight: Tensor
    out_proj_bias: Tensor | None
    mask_additive = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
        projections: dict[str, int],
    ) -> None:
        """``projections`` names each input weight, with the number of matrices that it joins."""
        super().__init__()
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim {embed_dim} is not a multiple of num_heads {num_heads}")
        if impl not in ("fast", "default"):
            raise ValueError(f"impl must be 'fast' or 'default', got {impl!r}")
        check_number("dropout", dropout, 0, 1)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.bias, self.impl = dropout, bias, impl
        self.include_norm_add = include_norm_add
        self.scaling = self.head_dim**-0.5

        # Optimizer checkpoints go by position: weights, then biases, then the norm.
        self._projections = projections | {"out_proj_weight": 1}
        for name, parts in self._projections.items():
            self.register_parameter(name, nn.Parameter(torch.empty(parts * embed_dim, embed_dim)))
        for name, parts in self._projections.items():
            vector = nn.Parameter(torch.empty(parts * embed_dim)) if bias else None
            self.register_parameter(name.replace("weight", "bias"), vector)
        if include_norm_add:
            is_fast = impl == "fast"
            self.lyr_nrm_gamma_weights = nn.Parameter(torch.empty(embed_dim)) if is_fast else None
            self.lyr_nrm_beta_weights = nn.Parameter(torch.empty(embed_dim)) if is_fast else None
            self.lyr_nrm = None if is_fast else FusedLayerNorm(embed_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parts in self._projections.items():
            # The gain gives each joined matrix the variance that it would have alone.
            nn.init.xavier_uniform_(getattr(self, name), gain=math.sqrt((1 + parts) / 2))
            if self.bias:
                nn.init.zeros_(getattr(self, name.replace("weight", "bias")))
        if self.include_norm_add:
            weight, bias = self._norm_parameters()
            nn.init.ones_(weight)
            nn.init.zeros_(bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """Return the output and None: as in Apex, attention weights are never returned.

        ``key_padding_mask`` is batch x source and ``attn_mask`` is target x source; a position
        that is not zero is masked. ``is_training`` turns dropout on, whatever the module's mode.
        """
        self._check_sequence("query", query)
        dropout = self.dropout if is_training else 0.0
        source = query
        if self.include_norm_add:
            source = layer_norm(query, self.embed_dim, *self._norm_parameters())
        queries, keys, values = self._project(source, key)
        mask = self._mask(key_padding_mask, attn_mask, queries, keys)
        heads = F.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, scale=self.scaling
        )
        joined = heads.permute(2, 0, 1, 3).flatten(2)
        output = F.linear(joined, self.out_proj_weight, self.out_proj_bias)
        if self.include_norm_add:
            output = query + F.dropout(output, dropout)
        return output, None

    def _project(self, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each batch x head x time x channel."""
        raise NotImplementedError

    def _heads(self, sequence: Tensor, name: str) -> tuple[Tensor, ...]:
        weight, bias = getattr(self, name), getattr(self, name.replace("weight", "bias"))
        split = (self.num_heads, self._projections[name], self.head_dim)
        projected: Tensor = F.linear(sequence, weight, bias).unflatten(2, split)
        return projected.permute(3, 1, 2, 0, 4).unbind()

    def _norm_parameters(self) -> tuple[Tensor, Tensor]:
        if self.lyr_nrm is not None:
            return self.lyr_nrm.weight, self.lyr_nrm.bias
        return self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights  # type: ignore[return-value]

    def _mask(
        self, padding: Tensor | None, timing: Tensor | None, queries: Tensor, keys: Tensor
    ) -> Tensor | None:
        batch, _, targets, _ = queries.shape
        sources = keys.shape[2]
        total = None
        for name, mask, shape, spread in (
            ("key_padding_mask", padding, (batch, sources), (batch, 1, 1, sources)),
            ("attn_mask", timing, (targets, sources), (1, 1, targets, sources)),
        ):
            if mask is None:
                continue
            if mask.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(mask.shape)}")
            if not (self.mask_additive and mask.is_floating_point()):
                mask = queries.new_zeros(shape).masked_fill(mask != 0, -math.inf)
            mask = mask.to(queries.dtype).reshape(spread)
            total = mask if total is None else total + mask
        return total

    def _check_sequence(self, name: str, sequence: Tensor) -> None:
        check_float(name, sequence)
        if sequence.dim() != 3 or sequence.shape[2] != self.embed_dim:
            raise ValueError(
                f"{name} must be time x batch x {self.embed_dim}, got {tuple(sequence.shape)}"
            )


class SelfMultiheadAttn(_MultiheadAttn):
    """Attention of ``query`` to itself: ``key`` and ``value`` are not read.

    With ``include_norm_add`` it computes ``query + dropout(attention(layer_norm(query)))``.
    With ``mask_additive`` a floating-point mask is added to the scores.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        separate = {"q_weight": 1, "k_weight": 1, "v_weight": 1}
        projections = separate if separate_qkv_params else {"in_proj_weight": 3}
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)
        self.separate_qkv_params, self.mask_additive = separate_qkv_params, mask_additive

    def _project(self, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        if self.separate_qkv_params:
            return tuple(self._heads(query, f"{part}_weight")[0] for part in "qkv")
        return self._heads(query, "in_proj_weight")


class EncdecMultiheadAttn(_MultiheadAttn):
    """Attention of ``query`` to ``key``, which gives the values too: ``value`` is not read."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        projections = {"in_proj_weight_q": 1, "in_proj_weight_kv": 2}
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)

    def _project(self, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        self._check_sequence("key", key)
        if key.shape[1] != query.shape[1]:
            raise ValueError(f"key has a batch of {key.shape[1]}, but query of {query.shape[1]}")
        return self._heads(query, "in_proj_weight_q") + self._heads(key, "in_proj_weight_kv")
