"""Runs an encoder's layers on the packed rows of a batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.models._encoders.packing import Packing, Selection
from halfstep.models._encoders.parts import Layer, LayerParts
from halfstep.models._encoders.sublayer import Sublayer
from halfstep.models._ops.product import product_dtype


class LastLayer(NamedTuple):
    """The last layer, stopped after attention. What remains of it works row by row."""

    layer: Layer
    mixed: Tensor  # attention's output
    input: Tensor

    def output(self, rows: Selection) -> Tensor:
        hidden = self.layer.attention.finish(rows.take(self.mixed), rows.take(self.input))
        return self.layer.feed_forward(hidden)


class Encoded(NamedTuple):
    packing: Packing
    read: Tensor  # the last layer's output on the rows that are read
    last: LastLayer | None  # None if every packed row is read
    dtype: torch.dtype  # of the library's hidden states


def output_dtype(embedded: Tensor) -> torch.dtype:
    """That of the library's layers. Under autocast ours keep 16 bits, also in the residual sums."""
    dtype = torch.promote_types(embedded.dtype, product_dtype(embedded))
    widens_norms = embedded.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.promote_types(dtype, torch.float32) if widens_norms else dtype


def encode(
    embedded: Tensor,
    parts: Sequence[LayerParts],
    packing: Packing,
    after_layer: Callable[[Tensor, Selection], Tensor] = lambda rows, selection: rows,
) -> Encoded:
    """``after_layer`` is given each layer's output, and which rows of the batch those are."""
    seeds = _seeds(3 * len(parts), embedded.device)
    hidden = packing.from_batch.take(embedded.to(product_dtype(embedded)).flatten(0, 1))
    last = None
    for index, part in enumerate(parts):
        layer = _for_batch(part, packing, seeds)
        if index + 1 == len(parts) and not packing.reads_all:
            # Backward starts with this layer, so a checkpoint of it would save nothing.
            layer = layer.stacked(hidden)
            last = LastLayer(layer, layer.attention.mixed(hidden), hidden)
            hidden = last.output(packing.read_from_packed)
        elif part.checkpoint:
            hidden = part.checkpoint(lambda x, layer=layer: _output(layer, x), hidden)
        else:
            hidden = _output(layer, hidden)
        hidden = after_layer(hidden, packing.read_from_batch if last else packing.from_batch)
    return Encoded(packing, hidden, last, output_dtype(embedded))


def _output(layer: Layer, input: Tensor) -> Tensor:
    layer = layer.stacked(input)
    return layer.feed_forward(layer.attention(input))


def _for_batch(part: LayerParts, packing: Packing, seeds: Iterator[Tensor]) -> Layer:
    def seeded(half: Sublayer) -> Sublayer:
        return half._replace(norm=half.norm._replace(seed=next(seeds))) if half.norm.p else half

    first, second = part.layer
    return Layer(seeded(first)._replace(mix=first.mix(seeds, packing)), seeded(second))


def _seeds(count: int, device: torch.device) -> Iterator[Tensor]:
    """One draw from torch's generator, which is not made unless a seed is wanted."""
    yield from torch.randint(2**63 - 1, (count, 1), device=device)
