"""A call of a stack of layers that has been checked and planned, and how it runs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.layers.block import Shared
from halfstep.models.layers.packing import Batch, Packing, Selection
from halfstep.models.layers.stack import Encoded, Stack, encode, output_dtype


class Embedded(NamedTuple):
    """What a family computes before the first layer."""

    hidden: Tensor  # [sequences, length, features]
    rotary: Mapping[str, tuple[Tensor, Tensor]] = {}  # as in a ``Batch``
    bias: Tensor | None = None  # as in a ``Shared``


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
    layerdrop: float = 0.0  # the chance that a layer is left out

    def run(
        self, keeps_unread: bool = False, memory: Memory | None = None
    ) -> tuple[Encoded, tuple[Tensor, ...] | None]:
        """The layers' output, and the hidden states if they are wanted."""
        start, packing, stack = self.embed(self.module, self.arguments), self.packing, self.stack
        embedded, rotary, bias = start if isinstance(start, Embedded) else Embedded(start)
        if embedded.shape[:-1] != packing.shape or embedded.device != packing.device:
            raise ValueError("the embeddings changed the batch's shape or device; do not fuse")
        if self.layerdrop:  # drawn as transformers draws it
            layers = [each for each in stack.layers if not torch.rand([]) < self.layerdrop]
            stack = stack._replace(layers=layers)
        batch = Batch(packing, rotary, source=memory and memory.packing)
        options: Any = {"keeps_unread": keeps_unread, "keeps_padding": self.defers_padding}
        options["shared"] = Shared(memory.rows if memory else None, bias)
        if not self.wants_hidden_states:
            return encode(embedded, stack, batch, None, **options), None
        dtype = output_dtype(embedded)
        states = [embedded.to(dtype) if embedded.is_cuda else embedded]

        def through_state(rows: Tensor, selection: Selection) -> Tensor:
            """Record a hidden state, and continue from it so that it gets the full gradient."""
            states.append(self.padded(rows, torch.promote_types(rows.dtype, dtype), selection))
            return selection.take(states[-1].to(rows.dtype).flatten(0, 1))

        encoded = encode(states[0], stack, batch, through_state, **options)
        dtype = encoded.dtype
        read = through_state(encoded.read, packing.read_from_batch)
        return encoded._replace(read=read), tuple(states)

    def padded(
        self, rows: Tensor, dtype: torch.dtype | None = None, selection: Selection | None = None
    ) -> Tensor:
        """Scatter rows back into the padded batch. By default they are the rows that are read."""
        with outside_modes():
            rows = (selection or self.packing.read_from_batch).put_back(rows.to(dtype=dtype))
            return rows.view(*self.packing.shape, -1)
