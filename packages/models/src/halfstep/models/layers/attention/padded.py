"""Attention on a GPU where packed flash attention cannot run: on padded sequences."""

import functools
from collections.abc import Callable, Sequence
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
from halfstep.models.layers.attention.sharing import repeated, summed
from halfstep.models.layers.attention.tiles import Tiles
from halfstep.models.layers.packing import Packing


class EfficientRoute(Route):
    """On torch's memory-efficient kernel. It saves packed rows alone, and pads them again."""

    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        self._tiles, self._dtype = Tiles(like, packing, settings), like.dtype
        self._p, self._scale, self._biased = settings.p, settings.scale, settings.biased
        self._group, self._biases = settings.group, WeakIdKeyDictionary()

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
            *repeated(inputs[:3], self._group),
            bias,
            True,
            self._p,
            tiles.is_causal,
            scale=self._scale,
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
            grad,
            *repeated(inputs[:3], self._group),
            bias,
            output,
            *state,
            *options,
            scale=self._scale,
        )
        if not self._biased:
            return summed(grads, self._group)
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
    if tiles.is_causal and mask is not None:  # SDPA takes only one of them
        mask = (mask[:, :1] + _later_keys(mask)).expand_as(mask)
    with without_autocast(qkv.device):
        query, key, value = tiles.split(qkv, *context) if table is None else tiles.split(qkv)
        # A pass with no gradient must drop what one with a gradient does. SDPA may not with a
        # bias, since it chooses its kernel by whether that needs a gradient.
        if not ((is_eager or settings.biased) and (p or needs_grad(qkv, *context))):
            if table is not None:
                mask = tiles.masked_bias(table, qkv.dtype)
            return tiles.join(_sdpa(query, key, value, mask, is_causal, settings))
        if table is None:
            scores = _shared_product(query * settings.scale, key.mT)
        else:  # in the table's dtype, so that its gradient is summed in that
            scores = (query.to(table.dtype) * settings.scale) @ key.to(table.dtype).mT
            scores += tiles.bias(table)
        if is_causal:
            mask = _later_keys(scores)
        if mask is not None:
            scores += mask
        return tiles.join(_shared_product(F.dropout(scores.softmax(-1).to(value.dtype), p), value))


def _later_keys(like: Tensor) -> Tensor:
    return like.new_full(like.shape[2:], -torch.inf).triu_(1)


def _shared_product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``, where adjacent heads of ``left`` may share one of ``right``."""
    if left.shape[1] == right.shape[1]:
        return left @ right
    return (left.reshape(*right.shape[:2], -1, left.shape[3]) @ right).view(*left.shape[:3], -1)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    settings: Settings,
) -> Tensor:
    group = settings.group
    sdpa: Callable[..., Tensor] = functools.partial(
        F.scaled_dot_product_attention,
        dropout_p=settings.p,
        is_causal=is_causal,
        scale=settings.scale,
    )
    if group == 1:
        return sdpa(query, key, value, mask)
    suits_flash = mask is None and query.is_cuda and query.itemsize == 2
    if suits_flash and torch.cuda.get_device_capability(query.device) >= (8, 0):
        return sdpa(query, key, value, enable_gqa=True)
    # With that option the other calls would hold every score. One key head expands with no copy.
    mask = None if mask is None else mask[:, :group]
    pairs = (each.unsqueeze(2).expand(-1, -1, group, -1, -1).unbind(1) for each in (key, value))
    return torch.cat(
        [sdpa(*one, mask) for one in zip(query.split(group, 1), *pairs, strict=True)], 1
    )
