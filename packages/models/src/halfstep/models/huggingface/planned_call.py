"""A call of a stack of layers that has been checked and planned, and how it runs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.layers.block import Shared
from halfstep.models.layers.packing import Batch, Buckets, Packing, Selection
from halfstep.models.layers.stack import Encoded, Stack, encode, output_dtype
from halfstep.models.ops.product import product_dtype


class Embedded(NamedTuple):
    """What a family computes before the first layer."""

    hidden: Tensor  # [sequences, length, features]
    rotary: Mapping[str, tuple[Tensor, Tensor]] = {}  # as in a ``Batch``
    bias: Tensor | None = None  # as in a ``Shared``
    memory: Tensor | None = None  # as in a ``Shared``
    buckets: Buckets | None = None
    # From ``hidden`` and the first layer's output, both padded, to the second layer's input.
    after_first_layer: Callable[[Tensor, Tensor], Tensor] | None = None


class Memory(NamedTuple):
    """An encoder's output, as a decoder reads it."""

    rows: Tensor
    packing: Packing


class PlannedCall(NamedTuple):
    """A call that the fused forward supports. Nothing has been computed yet."""

    embed: Callable[[Any, Arguments], Tensor | Embedded]
    module: Any
    arguments: Arguments
    stack: Stack
    packing: Packing
    wants_hidden_states: bool
    defers_padding: bool
    ties_last_state: bool  # as in an ``Encoder``
    layerdrop: float = 0.0  # the chance that a layer is left out
    # If ``packing`` only stands in: from the embeddings' shape and device, to the real one.
    replan: Callable[[Any, torch.device], Packing] | None = None

    def run(
        self, keeps_unread: bool = False, memory: Memory | None = None
    ) -> tuple[Encoded, tuple[Tensor, ...] | None]:
        """The layers' output, and the hidden states if they are wanted."""
        start, packing, stack = self.embed(self.module, self.arguments), self.packing, self.stack
        start = start if isinstance(start, Embedded) else Embedded(start)
        embedded = start.hidden
        if self.replan:
            with outside_modes():
                packing = self.replan((*embedded.shape[:2],), embedded.device)
        if embedded.shape[:-1] != packing.shape or embedded.device != packing.device:
            raise ValueError("the embeddings changed the batch's shape or device; do not fuse")
        if self.layerdrop:  # drawn as transformers draws it
            layers = [each for each in stack.layers if not torch.rand([]) < self.layerdrop]
            stack = stack._replace(layers=layers)
        batch = Batch(packing, start.rotary, None, memory and memory.packing, start.buckets)
        options: Any = {"keeps_unread": keeps_unread, "keeps_padding": self.defers_padding}
        options["shared"] = Shared(memory.rows if memory else start.memory, start.bias)
        if not (self.wants_hidden_states or start.after_first_layer):
            return encode(embedded, stack, batch, None, **options), None
        dtype, between = output_dtype(embedded, stack), [*filter(None, [start.after_first_layer])]
        if not self.ties_last_state:  # no norm has a part in any state, so autocast widens none
            dtype = torch.promote_types(embedded.dtype, product_dtype(embedded))
        states = [embedded.to(dtype) if embedded.is_cuda else embedded]

        def through_state(rows: Tensor, selection: Selection) -> Tensor:
            """Record a hidden state, and continue from it so that it gets the full gradient."""
            if not (self.wants_hidden_states or between):
                return rows
            own = torch.promote_types(rows.dtype, dtype) if self.ties_last_state else dtype
            state = padded(rows, packing, own, selection)
            states.append(between.pop()(states[0], state) if between else state)
            return selection.take(states[-1].to(rows.dtype).flatten(0, 1))

        final_norm = None if self.ties_last_state else stack.final_norm
        if final_norm:
            stack = stack._replace(final_norm=None)
        encoded = encode(states[0], stack, batch, through_state, **options)
        dtype = encoded.dtype if self.ties_last_state else dtype
        read = through_state(encoded.read, packing.read_from_batch)
        encoded = encoded._replace(read=final_norm(read) if final_norm else read)
        return encoded, tuple(states) if self.wants_hidden_states else None


def padded(
    rows: Tensor,
    packing: Packing,
    dtype: torch.dtype | None = None,
    selection: Selection | None = None,
) -> Tensor:
    """Scatter rows back into the padded batch. By default they are the rows that are read."""
    with outside_modes():
        rows = (selection or packing.read_from_batch).put_back(rows.to(dtype=dtype))
        return rows.view(*packing.shape, -1)
