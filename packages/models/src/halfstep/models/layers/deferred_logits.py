"""A stack's deferred outputs, such as logits for the tokens that its own loss does not need."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.op import needs_torch_ops
from halfstep.models.layers.block import Layer, Shared
from halfstep.models.layers.completion import Completion
from halfstep.models.layers.deferred import deferred
from halfstep.models.layers.parts import Chain, detached, tensors_of, with_tensors
from halfstep.models.layers.stack import Encoded, Kept

Parts = Sequence[Any]  # row-wise functions, applied in order
Copies = Mapping[int, Tensor] | None  # as ``deferred`` takes them


class Snapshot:
    """What a forward has kept, and some more parts, as the flat lists that ``deferred`` takes."""

    def __init__(self, encoded: Encoded, known: Tensor, parts: Any, copies: Copies = None) -> None:
        layers = [each.layer for each in encoded.kept]
        self._layers = [Layer(detached(e.blocks)) if e.calls_modules else e for e in layers]
        self._parts = detached(parts)
        inputs = [each.input for each in encoded.kept]
        others = known, encoded.embedded, *encoded.shared
        self._is_given = [each is not None for each in others]
        self._activations = [*itertools.compress(others, self._is_given), *inputs]
        self._copies = encoded.copies
        self._copies |= copies or {}
        emptied: dict[str, Any] = dict(read=None, embedded=None, shared=Shared())
        self._template = encoded._replace(**emptied, kept=[], copies={})

    def defer(self, compute: Callable[..., Tensor], *layout: Any, **options: Any) -> Tensor:
        """A deferred tensor of this shape and dtype. ``compute`` is to call ``restore``."""
        own = itertools.chain.from_iterable(each.parameters for each in self._layers)
        weights = [*own, *tensors_of(self._parts)]
        # From now on they are held as saved tensors and copies alone, so that they can be freed.
        activations, self._activations = self._activations, []
        copies, self._copies = self._copies, {}
        return deferred(compute, activations, weights, *layout, copies=copies, **options)  # type: ignore[arg-type,misc]

    def restore(self, tensors: Sequence[Tensor]) -> tuple[Encoded, Tensor, Any]:
        """The three arguments of the constructor, made of these tensors."""
        given: Any = iter(tensors)
        known, embedded, *shared = [next(given) if each else None for each in self._is_given]
        inputs = [next(given) for _ in self._layers]
        layers = [Layer(with_tensors(each.blocks, given)) for each in self._layers]
        kept = [Kept(*pair) for pair in zip(layers, inputs, strict=True)]
        encoded = self._template._replace(kept=kept, embedded=embedded, shared=Shared(*shared))
        return encoded, known, with_tensors(self._parts, given)  # type: ignore[return-value]


def deferred_logits(
    encoded: Encoded,
    known: Tensor,
    head: Parts,
    tail: Parts,
    shape: Sequence[int],
    dtype: torch.dtype,
    copies: Copies = None,
) -> Tensor:
    """A deferred ``tail(head(the stack's output))`` in the batch's shape.

    ``known`` is the output of ``head`` on the rows that were read. Any other rows go through the
    layers that ``encoded`` has kept, where they attend to the real tokens' saved activations.
    """
    is_partial, read = encoded.is_partial, encoded.batch.packing.read_from_batch
    if not is_partial:
        encoded = encoded._replace(kept=[], embedded=None, shared=Shared())
    head = [*filter(None, [encoded.final_norm]), *head] if is_partial else []
    snapshot = Snapshot(encoded, known, [Chain(head), Chain(list(tail))], copies)

    def logits(tensors: Sequence[Tensor], needs_rest: bool) -> Tensor:
        (encoded, rows, (head, tail)), places = snapshot.restore(tensors), read
        if is_partial and needs_rest:
            hidden, places = Completion(encoded).unread()
            rows = torch.cat([rows, head(hidden).view(len(hidden), rows.shape[1])])
        return places.put_back(tail(rows)).view(shape)

    def for_gradient(grad: Tensor) -> Callable[..., Tensor]:
        """The function for backward. It skips the unread rows if their gradient is zero."""
        sources, needs_rest = read.inverse, True
        if sources is not None and not needs_torch_ops(grad):
            needs_rest = bool((grad.reshape(len(sources), -1).any(1) & (sources < 0)).any())
        return lambda *tensors: logits(tensors, needs_rest)

    return snapshot.defer(lambda *t: logits(t, True), shape, dtype, for_gradient=for_gradient)
