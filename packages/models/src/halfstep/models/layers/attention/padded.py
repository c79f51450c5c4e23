"""Attention on a GPU where packed flash attention cannot run: on padded sequences."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep.core import torch_private
from halfstep.core.cuda import gpu_of
from halfstep.core.tensors import needs_grad, without_autocast
from halfstep.models.layers.attention import first_use
from halfstep.models.layers.attention.route import Gradients, Replayed, Route, Saved, Settings
from halfstep.models.layers.attention.tiles import Tiles
from halfstep.models.layers.packing import Packing


class EfficientRoute(Route):
    """On torch's memory-efficient kernel. It saves packed rows alone, and pads them again."""

    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        self._tiles, self._dtype = Tiles(like, packing, settings), like.dtype
        self._p, self._scale, self._biased = settings.p, settings.scale, settings.biased
        self._biases = WeakIdKeyDictionary()

    @staticmethod
    def is_usable(like: Tensor, packing: Packing, settings: Settings) -> bool:
        """For a tensor whose backend is "cuda"."""
        return (
            like.is_cuda
            and torch.backends.cuda.mem_efficient_sdp_enabled()
            and (like.dtype is not torch.bfloat16 or gpu_of(like).capability >= 80)
            and settings.head_size % 8 == 0
            and settings.p < 1
            and Tiles.most(packing, settings) <= first_use.MOST_SEQUENCES
            and first_use.passes_check(
                "efficient attention", EfficientRoute, like, packing, settings
            )
        )

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        tiles, inputs = self._tiles, self._inputs(qkv, *context)
        bias = self._bias(*context) if self._biased else tiles.mask
        padded, *state = torch_private.efficient_forward(
            *inputs[:3], bias, True, self._p, tiles.is_causal, scale=self._scale
        )
        output = tiles.join(padded)
        return output, (qkv, output, *state, *context)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        tiles, inputs = self._tiles, self._inputs(saved[0], *saved[5:])
        grads = self._gradients(tiles.spread(saved[1]), saved[2:5], tiles.spread(grad), *inputs)
        grad_qkv, *grad_source = tiles.join_gradients(grads[:3])
        return grad_qkv, None, *grad_source, *grads[3:]

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        tiles, inputs = self._tiles, self._inputs(qkv, *context)
        padded = tiles.spread(saved[1].detach())
        gradients = functools.partial(self._gradients, padded, saved[2:5])
        return tiles.join(Replayed.apply(padded, gradients, *inputs))  # type: ignore[no-untyped-call]

    def _inputs(self, qkv: Tensor, *context: Tensor) -> list[Tensor]:
        """The padded queries, keys and values, and then the table if there is one."""
        if self._biased:
            return [*self._tiles.split(qkv), *context]
        return self._tiles.split(qkv, *context)

    def _gradients(
        self, output: Tensor, state: Saved, grad: Tensor, *inputs: Tensor
    ) -> Sequence[Any]:
        """Of ``_inputs``."""
        tiles, wants_table = self._tiles, self._biased and inputs[3].requires_grad
        bias = self._bias(inputs[3]) if self._biased else tiles.mask
        options = self._p, (True, True, True, wants_table), tiles.is_causal
        *grads, grad_bias = torch_private.efficient_backward(
            grad, *inputs[:3], bias, output, *state, *options, scale=self._scale
        )
        if not self._biased:
            return [*grads]
        return [*grads, tiles.table_gradient(grad_bias) if wants_table else None]

    def _bias(self, table: Tensor) -> Tensor:
        """The layers share one table, so this is kept while that lives and is not changed."""
        # Selective checkpointing expects the same ops again. Inference counts no changes.
        if torch_private.count_dispatch_modes() or table.is_inference():
            return self._tiles.masked_bias(table, self._dtype)
        version = torch_private.version_of(table)
        known: tuple[int, Tensor] | None = self._biases.get(table)
        if known is None or known[0] != version:
            known = self._biases[table] = version, self._tiles.masked_bias(table, self._dtype)
        return known[1]


def attend(
    tiles: Tiles, settings: Settings, is_eager: bool, qkv: Tensor, *context: Tensor
) -> Tensor:
    """Attention by torch's public ops and autograd. Dropout draws from torch's generator.

    ``is_eager`` uses only ops that support double backward, like transformers' eager attention.
    """
    table, mask, p = context[0] if settings.biased else None, tiles.mask, settings.p
    is_causal = tiles.is_causal and mask is None
    with without_autocast(qkv.device):
        query, key, value = tiles.split(qkv, *context) if table is None else tiles.split(qkv)
        # A pass with no gradient must drop what one with a gradient does. SDPA may not with a
        # bias, since it chooses its kernel by whether that needs a gradient.
        if not ((is_eager or settings.biased) and (p or needs_grad(qkv, *context))):
            if table is not None:
                mask = tiles.masked_bias(table, qkv.dtype)
            output = F.scaled_dot_product_attention(
                query, key, value, mask, p, is_causal, scale=settings.scale
            )
            return tiles.join(output)
        if table is None:
            scores = (query * settings.scale) @ key.mT
        else:  # in the table's dtype, so that its gradient is summed in that
            scores = (query.to(table.dtype) * settings.scale) @ key.to(table.dtype).mT
            scores += tiles.bias(table)
        if is_causal:
            mask = scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
        if mask is not None:
            scores += mask
        return tiles.join(F.dropout(scores.softmax(-1).to(value.dtype), p) @ value)
