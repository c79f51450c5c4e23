"""A layer is a list of blocks. A family of models says which parts each block has."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.core.cuda import is_aligned
from halfstep.core.layouts import is_ready
from halfstep.models.layers.activation import Activation
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.packing import Batch, Selection
from halfstep.models.layers.parts import Called, map_tensors, tensors_of
from halfstep.models.layers.residual import AddNorm
from halfstep.models.ops.add import dropout_add
from halfstep.models.ops.linear import Linear

Seeds = Sequence[Tensor | None]  # two for each block: its mixer's and its dropout's
Checkpoint = Callable[..., Tensor]  # takes a function and its arguments, as torch's does


class Shared(NamedTuple):
    """What every layer of a stack may read beside its input. Each gets a gradient."""

    # An encoder's output, on the rows of ``Batch.source``; or a row for each of ``Batch.buckets``.
    memory: Tensor | None = None
    bias: Tensor | None = None  # the table of a ``biased`` attention


class Block(NamedTuple):
    """``post_norm(x + gain * dropout(outward(mixer(inward(pre_norm(x))))))``, on packed rows.

    ``x`` is the residual stream, and what is added to it is the branch. For cross-attention and
    disentangled attention, ``source`` makes the mixer's context from the memory.
    """

    inward: Linear | Called
    mixer: Attention | Activation | Called
    outward: Linear | Called
    dropout: float = 0.0
    pre_norm: Norm | None = None
    post_norm: Norm | None = None
    gain: Tensor | None = None  # for each feature of the branch
    source: Linear | Called | None = None
    source_dropout: float = 0.0  # on the memory
    fp16_limit: float | None = None  # for a layer's last block: an fp16 stream saturates there

    @property
    def is_biased(self) -> bool:
        return getattr(self.mixer, "biased", False)

    def by_parts(
        self,
        stream: Tensor,
        batch: Batch,
        seeds: Seeds,
        rows: Selection,
        shared: Shared,
        mix: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """The output on these rows, with each part as an op of autograd's.

        ``mix`` takes the place of the mixer, to repeat an earlier pass.
        """
        inner = self.inward(stream if self.pre_norm is None else self.pre_norm(stream))
        context: list[Any] = [shared.bias] if self.is_biased else []
        if self.source is not None:
            memory: Any = shared.memory
            if p := self.source_dropout:
                memory = dropout_add(memory, None, source_seed(seeds[0]), p, batch.masks)
            context = [self.source(memory)]
        if isinstance(self.mixer, Called):
            mixed = self.mixer(inner)
        elif mix is None:
            mixed = self.mixer(inner, batch, seeds[0], *context)
        else:
            mixed = mix(inner, *context)
        branch = self.outward(rows.take(mixed))
        p = self.dropout
        if self.gain is not None:
            branch, p = dropout_add(branch, None, seeds[1], p, batch.masks) * self.gain, 0.0
        return AddNorm(p, self.post_norm)(branch, rows.take(stream), seeds[1], batch.masks)


def source_seed(mixers: Any) -> Tensor:
    """The seed of ``source_dropout``, from the mixer's."""
    return ~mixers  # type: ignore[no-any-return]


class Layer:
    """Blocks that run in order, and what the runner needs to know of them.

    Args:
        checkpoint: the function that recomputes the layer in backward, if there is one.
    """

    def __init__(self, blocks: Sequence[Block], checkpoint: Checkpoint | None = None) -> None:
        self.blocks, self.checkpoint = tuple(blocks), checkpoint
        self.fp16_limit = blocks[-1].fp16_limit
        self.parameters = tuple(tensors_of(self.blocks))
        self.rates = [
            p
            for each in blocks
            for p in (getattr(each.mixer, "p", 0) or each.source_dropout, each.dropout)
        ]
        self.bound: dict[Hashable, Any] = {}  # the runner's nodes for this kind of layer
        # After this block's mixer, each row is on its own, so unread rows can be left out.
        attending = [at for at, each in enumerate(blocks) if isinstance(each.mixer, Attention)]
        self.last_attention = max(attending, default=0)

    @functools.cached_property
    def calls_modules(self) -> bool:
        return any(isinstance(part, Called) for block in self.blocks for part in block)

    @functools.cached_property
    def kind(self) -> str | None:
        """Equal for layers that can share one bound node. None if this one cannot be a node."""
        if self.calls_modules or not all(map(is_ready, self.parameters)):
            return None
        return sys.intern(repr(map_tensors(self.blocks, _layout)))

    @functools.cached_property
    def single_blocks(self) -> list["Layer"]:
        return [Layer([block]) for block in self.blocks]


def _layout(parameter: Tensor) -> tuple[object, ...]:
    return *parameter.shape, parameter.dtype, parameter.device, is_aligned(parameter)
