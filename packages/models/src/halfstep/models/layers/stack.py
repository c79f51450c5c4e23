"""Runs a stack of layers on the packed rows of a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.backends import backend_state
from halfstep.core.tensors import ORDINARY_TYPES, aligned, sum_dtype
from halfstep.models.layers.block import Layer, Seeds, Shared
from halfstep.models.layers.node import Node, Pass
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.packing import Batch, Selection
from halfstep.models.layers.parts import Chain
from halfstep.models.ops.masks import masks_for
from halfstep.models.ops.product import Stacked, product_dtype

_Bound = tuple[Node, list[Any]]


class Stack(NamedTuple):
    layers: Sequence[Layer]  # it may be empty, after LayerDrop
    final_norm: Norm | Chain | None = None


class Kept(NamedTuple):
    """A layer that may have to run on more rows later."""

    layer: Layer
    input: Tensor


class Encoded(NamedTuple):
    batch: Batch
    read: Tensor  # the stack's output on the rows that are read
    dtype: torch.dtype  # of the unfused model's hidden states
    product_dtype: torch.dtype
    final_norm: Norm | Chain | None
    kept: list[Kept]  # the last few layers
    embedded: Tensor | None  # the batch's rows before the first layer, if padding is deferred
    shared: Shared
    copies: dict[int, Tensor]  # of weights, by their ids. All of its lazy outputs share them

    @property
    def is_partial(self) -> bool:
        """Whether it left rows out, and kept what is needed to compute them."""
        packing = self.batch.packing
        has_kept = bool(self.kept) or self.embedded is not None
        defers_padding = self.embedded is not None and packing.skips_padding
        return defers_padding or (has_kept and not packing.reads_all)

    @property
    def packed(self) -> Tensor:
        """The output on all packed rows, as a decoder's memory. Those not read are zeros."""
        return self.batch.packing.read_from_packed.put_back(self.read)


def output_dtype(embedded: Tensor, stack: Stack) -> torch.dtype:
    """The output dtype of unfused layers. Under autocast, ours may stay in 16 bits inside."""
    if isinstance(stack.final_norm, Norm) and not stack.final_norm.centered:
        return torch.promote_types(embedded.dtype, product_dtype(embedded))  # autocast leaves it
    widens_norms = embedded.is_cuda and torch.is_autocast_enabled("cuda")
    is_mixed = widens_norms or embedded.dtype != product_dtype(embedded)
    return sum_dtype(embedded) if is_mixed else embedded.dtype


def encode(
    embedded: Tensor,
    stack: Stack,
    batch: Batch,
    after_layer: Callable[[Tensor, Selection], Tensor] | None = None,
    *,
    shared: Shared = Shared(),  # noqa: B008
    keeps_unread: bool = False,
    keeps_padding: bool = False,
) -> Encoded:
    """Run the layers on ``embedded``, which is [sequences, length, features].

    ``after_layer`` gets the output of each but the last, and its rows' place in the batch. The
    options keep what a ``Completion`` needs: for the last layer's unread rows, or for all rows.
    """
    layers, packing, kept = stack.layers, batch.packing, []
    copies: dict[int, Tensor] = {}
    with outside_modes():
        runner, dtype = Runner(batch, product_dtype(embedded)), output_dtype(embedded, stack)
        # A stream that no norm resets grows with depth, and would lose precision in 16 bits.
        is_reset = bool(layers) and layers[0].blocks[0].post_norm is not None
        rows = embedded.to(runner.dtype if is_reset else dtype).flatten(0, 1)
        stream, all_seeds = packing.from_batch.take(rows), draw_seeds(layers, packing.device)
        if shared.memory is not None:  # once, rather than in each layer
            shared = Shared(aligned(shared.memory.to(runner.dtype)), shared.bias)
    can_checkpoint = torch.is_grad_enabled()
    for layer, seeds in zip(layers, all_seeds, strict=True):
        narrows = layer is layers[-1] and not packing.reads_all
        checkpoint, stacked = layer.checkpoint if can_checkpoint else None, None
        if is_kept := keeps_padding or (keeps_unread and narrows):
            stacked, own_copies = runner.copy_weights(layer, stream)
            kept.append(Kept(layer, stream))
            copies |= own_copies
        # DDP refuses a weight that is used both inside a reentrant checkpoint and outside it.
        # Such a checkpoint also gives the weights no gradient if its input needs none.
        if checkpoint and (is_kept or not stream.requires_grad):
            is_safe = getattr(checkpoint, "keywords", {}).get("use_reentrant") is False
            checkpoint = checkpoint if is_safe else _checkpoint
        if narrows:  # backward starts with this layer, so a checkpoint of it would save nothing
            stream = runner.run(layer, seeds, packing.read_from_packed, stacked, stream, *shared)
        elif checkpoint:
            run = functools.partial(runner.run, layer, seeds, None, stacked)
            stream = checkpoint(run, stream, *shared)
        else:
            stream = runner.run(layer, seeds, None, stacked, stream, *shared)
        if after_layer and layer is not layers[-1]:
            stream = after_layer(stream, packing.from_batch)
    if not layers:
        stream = packing.read_from_packed.take(stream)
    if stack.final_norm:
        stream = stack.final_norm(stream)
        # Autocast does not widen such a norm's output.
        if any(getattr(each, "narrows", False) for each in getattr(stack.final_norm, "parts", ())):
            dtype = stream.dtype
    first_input = rows if keeps_padding or (keeps_unread and not layers) else None
    for_later = kept, first_input, shared, copies
    return Encoded(batch, stream, dtype, runner.dtype, stack.final_norm, *for_later)


class Runner:
    """Runs layers on one batch: each as one node if it can be, or else block by block."""

    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        masks = masks_for(batch.packing.spans.new_empty(0, dtype=dtype))
        self.batch, self.dtype = batch._replace(masks=masks), dtype
        self._by_kind: dict[tuple[object, ...], _Bound | None] = {}

    def run(
        self,
        layer: Layer,
        seeds: Sequence[Seeds],
        rows: Selection | None,
        stacked: Sequence[Stacked] | None,
        stream: Tensor,
        *shared: Any,
    ) -> Tensor:
        """A layer's output, on ``rows`` if they are given. All rows take part in attention.

        ``shared`` is the fields of a ``Shared``, because a checkpoint must see each tensor.
        """
        with outside_modes():
            if bound := self._bound(layer, stream):
                node, mixers = bound
                if node.memory_widths:
                    _check_memory(shared[0], node.memory_widths, self.batch)
                this = Pass(layer.blocks, self.batch, mixers, seeds, rows, stacked)
                stream = node(layer, this, stream, shared)  # type: ignore[arg-type]
                return _saturated(stream, layer.fp16_limit) if layer.fp16_limit else stream
        if len(layer.blocks) == 1:
            rows = rows or Selection()
            stream = layer.blocks[0].by_parts(stream, self.batch, seeds[0], rows, Shared(*shared))
            return _saturated(stream, layer.fp16_limit) if layer.fp16_limit else stream
        for index, block in enumerate(layer.single_blocks):
            own_rows = rows if index == layer.last_attention else None
            stream = self.run(block, seeds[index : index + 1], own_rows, None, stream, *shared)
        return stream

    def copy_weights(
        self, layer: Layer, stream: Tensor
    ) -> tuple[list[Stacked] | None, dict[int, Tensor]]:
        """Copy a layer's weights in the products' dtype: for ``run``, and by parameter's id."""
        with outside_modes():
            bound = self._bound(layer, stream)
            return bound[0].copy_weights(layer) if bound else (None, {})

    def _bound(self, layer: Layer, stream: Tensor) -> _Bound | None:
        """The layer's node and its mixers, which all layers of its kind share in this pass."""
        if layer.kind is None or type(stream) not in ORDINARY_TYPES:
            return None
        key = layer.kind, stream.dtype, stream.shape[1]
        if key not in self._by_kind:
            node = self._node(layer, stream)
            mixers = node and node.mixers_for(layer, self.batch)
            self._by_kind[key] = (node, mixers) if node and mixers else None
        return self._by_kind[key]

    def _node(self, layer: Layer, stream: Tensor) -> Node | None:
        """The layer keeps its node for later passes, as long as the backends stay as they are."""
        is_cast = torch.is_autocast_enabled(stream.device.type)  # which sets the adapters' dtype
        key = stream.dtype, stream.shape[1], self.dtype, is_cast
        state = backend_state(stream.device), stream.device
        node, bound_in = layer.bound.get(key, (None, None))
        if bound_in != state:
            node = Node.bind(layer, stream, self.dtype)
            layer.bound[key] = node, state
        return node  # type: ignore[no-any-return]


def _saturated(stream: Tensor, limit: float) -> Tensor:
    return stream.clamp(-limit, limit) if stream.dtype is torch.float16 else stream


def _check_memory(memory: Tensor, widths: set[int], batch: Batch) -> None:
    """A kernel would misread a memory of another shape."""
    rows = batch.buckets.size if batch.buckets else batch.source and batch.source.rows
    device = batch.packing.device
    if {(rows, width) for width in widths} != {memory.shape} or memory.device != device:
        name = "table of relative positions" if batch.buckets else "encoder's output"
        raise ValueError(
            f"attention takes {rows} rows of {min(widths)} features on {device}, but the {name} "
            f"has shape {tuple(memory.shape)} on {memory.device}"
        )


def _checkpoint(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    return torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False)  # type: ignore[no-any-return]


def draw_seeds(layers: Sequence[Layer], device: torch.device) -> list[list[Seeds]]:
    """Each layer's dropout seeds, drawn from torch's generator in one call."""
    if not any(layer.drops for layer in layers):
        return [[[None] * len(rates) for rates in layer.rates] for layer in layers]
    count = sum(len(rates) for layer in layers for rates in layer.rates)
    drawn = iter(torch.randint(2**63 - 1, (count, 1), device=device).unbind())
    return [
        [[seed if p else None for p, seed in zip(own, drawn, strict=False)] for own in layer.rates]
        for layer in layers
    ]
