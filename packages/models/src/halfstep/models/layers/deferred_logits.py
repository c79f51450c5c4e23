"""Deferred logits, for the tokens that a model's own loss does not need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.op import needs_torch_ops
from halfstep.models.layers.block import Shared
from halfstep.models.layers.deferred import deferred
from halfstep.models.layers.parts import detached, tensors_of, with_tensors
from halfstep.models.layers.stack import Encoded, encode_rest

Parts = Sequence[Any]  # row-wise functions, applied in order


def deferred_logits(
    encoded: Encoded,
    known: Tensor,
    head: Parts,
    tail: Parts,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """A deferred ``tail(head(the stack's output))`` in the batch's shape.

    ``known`` is the output of ``head`` on the rows that were read. Any other rows go through the
    layers that ``encoded`` has kept, where they attend to the real tokens' saved activations.
    """
    batch, kept, embedded = encoded.batch, encoded.kept, encoded.embedded
    activations = [known, *(each.input for each in kept), *([] if embedded is None else [embedded])]
    head = [*filter(None, [encoded.final_norm]), *head] if kept else []
    parts = detached([[each.blocks for each in kept], head, list(tail)])
    depth, count, read = len(kept), len(activations), batch.packing.read_from_batch

    def logits(tensors: Sequence[Tensor], needs_rest: bool) -> Tensor:
        layers, head, tail = with_tensors(parts, iter(tensors[count:]))
        rows, places = tensors[0], read
        if layers and needs_rest:
            embedded = tensors[depth + 1] if count > depth + 1 else None
            hidden, places = encode_rest(layers, tensors[1 : depth + 1], embedded, batch, Shared())
            rows = torch.cat([rows, through(head, hidden).view(len(hidden), -1)])
        return places.put_back(through(tail, rows)).view(shape)

    def for_gradient(grad: Tensor) -> Callable[..., Tensor]:
        """The function for backward. It skips the unread rows if their gradient is zero."""
        sources, needs_rest = read.inverse, True
        if sources is not None and not needs_torch_ops(grad):
            needs_rest = bool((grad.reshape(len(sources), -1).any(1) & (sources < 0)).any())
        return lambda *tensors: logits(tensors, needs_rest)

    return deferred(
        lambda *tensors: logits(tensors, True),
        activations,
        tensors_of(parts),
        shape,
        dtype,
        {weight: copy for each in kept for weight, copy in each.copies.items()},
        for_gradient,
    )


def through(parts: Parts, rows: Tensor) -> Tensor:
    for part in parts:
        rows = part(rows)
    return rows
