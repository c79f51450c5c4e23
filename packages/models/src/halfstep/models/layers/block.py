"""A layer is a list of blocks. A family of models says which parts each block has."""

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.core.cuda import is_aligned
from halfstep.core.layouts import is_ready
from halfstep.models.layers.activation import Activation
from halfstep.models.layers.attention import Attention
from halfstep.models.layers.head_norms import HeadNorms
from halfstep.models.layers.lora import Adapted
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.packing import Batch, Selection
from halfstep.models.layers.parts import Called, Chain, map_tensors, tensors_of
from halfstep.models.layers.residual import AddNorm
from halfstep.models.ops.add import dropout_add
from halfstep.models.ops.linear import Linear
from halfstep.models.ops.product import product_dtype

Projection = Linear | Adapted | Called | Chain
Seeds = Sequence[Any]  # a block's, for each of its ``rates``: a tensor, or None for a rate of 0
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
    ``head_norms`` come between ``inward`` and the mixer, and ``branch_norm`` after ``outward``.
    """

    inward: Projection
    mixer: Attention | Activation | Called
    outward: Projection
    dropout: float = 0.0
    pre_norm: Norm | None = None
    post_norm: Norm | None = None
    gain: Tensor | None = None  # for each feature of the branch
    source: Projection | None = None
    source_dropout: float = 0.0  # on the memory
    fp16_limit: float | None = None  # for a layer's last block: an fp16 stream saturates there
    head_norms: HeadNorms | None = None
    branch_norm: Norm | None = None

    @property
    def rates(self) -> list[float]:
        """Of each dropout: the mixer's, the branch's, and then the adapters'."""
        adapters = (each for part in self._projections for each in getattr(part, "adapters", ()))
        own = getattr(self.mixer, "p", 0) or self.source_dropout, self.dropout
        return [*own, *(adapter.p for adapter in adapters)]

    @property
    def adapters_seeds(self) -> list[slice]:
        """Where those of ``inward``, ``outward`` and ``source`` are among the block's seeds."""
        counts = (len(getattr(part, "adapters", ())) for part in self._projections)
        ends = itertools.accumulate(counts, initial=2)
        return [*itertools.starmap(slice, itertools.pairwise(ends))]

    @property
    def _projections(self) -> tuple[Any, ...]:
        return self.inward, self.outward, self.source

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
        inward, outward, source = (
            _seeded(part, seeds[at], batch)
            for part, at in zip(self._projections, self.adapters_seeds, strict=True)
        )
        inner = inward(stream if self.pre_norm is None else self.pre_norm(stream))
        if not isinstance(self.mixer, Called):  # a quantized layer returns its input's dtype
            inner = inner.to(product_dtype(inner))
        if self.head_norms:
            inner = self.head_norms(inner)
        context: list[Any] = [shared.bias] if self.is_biased else []
        if self.source is not None:
            memory: Any = shared.memory
            if p := self.source_dropout:
                memory = dropout_add(memory, None, source_seed(seeds[0]), p, batch.masks)
            context = [source(memory).to(inner.dtype)]
        if isinstance(self.mixer, Called):
            mixed = self.mixer(inner)
        elif mix is None:
            mixed = self.mixer(inner, batch, seeds[0], *context)
        else:
            mixed = mix(inner, *context)
        branch = outward(rows.take(mixed))
        if self.branch_norm:
            branch = self.branch_norm(branch)
        p = self.dropout
        if self.gain is not None:
            branch, p = dropout_add(branch, None, seeds[1], p, batch.masks) * self.gain, 0.0
        return AddNorm(p, self.post_norm)(branch, rows.take(stream), seeds[1], batch.masks)


def _seeded(part: Any, seeds: Seeds, batch: Batch) -> Callable[[Tensor], Tensor]:
    return functools.partial(part, seeds=seeds, masks=batch.masks) if seeds else part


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
        self.rates = [block.rates for block in blocks]
        self.drops = any(map(any, self.rates))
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
