"""Attention on a GPU where packed flash attention cannot run: on padded sequences."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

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
        self._tiles, self._p, self._scale = (
            Tiles(like, packing, settings),
            settings.p,
            settings.scale,
        )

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
            and first_use.passes_check("efficient attention", EfficientRoute, like, settings)
        )

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        tiles = self._tiles
        padded, *state = torch_private.efficient_forward(
            *tiles.split(qkv), tiles.bias, True, self._p, scale=self._scale
        )
        output = tiles.join(padded)
        return output, (qkv, output, *state)

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        (qkv, output, *state), tiles = saved, self._tiles
        grads = self._gradients(tiles.spread(output), state, tiles.spread(grad), *tiles.split(qkv))
        return tiles.join_gradients(grads), None

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        (_, output, *state), tiles = saved, self._tiles
        padded = tiles.spread(output.detach())
        gradients = functools.partial(self._gradients, padded, state)
        return tiles.join(Replayed.apply(padded, gradients, *tiles.split(qkv)))  # type: ignore[no-untyped-call]

    def _gradients(
        self, output: Tensor, state: Saved, grad: Tensor, *inputs: Tensor
    ) -> Sequence[Tensor]:
        wanted = True, True, True, False  # all but the bias's
        grads: Sequence[Tensor] = torch_private.efficient_backward(
            grad, *inputs, self._tiles.bias, output, *state, self._p, wanted, scale=self._scale
        )
        return grads[:3]


def attend(qkv: Tensor, tiles: Tiles, settings: Settings, is_eager: bool) -> Tensor:
    """Attention by torch's public ops and autograd. Dropout draws from torch's generator.

    ``is_eager`` uses only ops that support double backward, like transformers' eager attention.
    """
    with without_autocast(qkv.device):
        (query, key, value), p, scale = tiles.split(qkv), settings.p, settings.scale
        # A pass with no gradient must drop what one with a gradient does.
        if not (is_eager and (p or needs_grad(qkv))):
            output = F.scaled_dot_product_attention(query, key, value, tiles.bias, p, scale=scale)
            return tiles.join(output)
        scores = (query * scale) @ key.mT
        if tiles.bias is not None:
            scores += tiles.bias
        return tiles.join(F.dropout(scores.softmax(-1), p) @ value)
