"""A head over a vocabulary, with its loss, on the rows that a stack has read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.models.layers.block import Projection
from halfstep.models.layers.deferred import through_logits
from halfstep.models.layers.deferred_logits import deferred_logits
from halfstep.models.layers.parts import Cast, Chain
from halfstep.models.layers.stack import Encoded
from halfstep.models.ops.linear import Linear
from halfstep.models.ops.product import product_dtype
from halfstep.xentropy import cross_entropy, linear_cross_entropy


class VocabularyHead(NamedTuple):
    transform: Sequence[Any]  # row-wise parts, before the decoder
    decoder: Projection
    # A bias that the model itself adds to a Linear's output, so that its dtype may widen that.
    added: Tensor | None = None

    def __call__(
        self, encoded: Encoded, labels: Tensor | None, defers: bool, reduction: str = "mean"
    ) -> tuple[Tensor | None, Tensor]:
        """The loss if there are labels, and the padded batch's logits."""
        hidden, packing = Chain(self.transform)(encoded.read), encoded.batch.packing
        decoder, dtype = self.decoder, product_dtype(hidden)
        if self.added is not None and isinstance(decoder, Linear):
            decoder = Linear(decoder.weights, [self.added.to(decoder.weights[0].dtype)])
            dtype = torch.promote_types(dtype, self.added.dtype)
        if labels is not None and defers:
            head = self._replace(decoder=decoder)
            return head.deferring(encoded, hidden, labels.reshape(-1), dtype, reduction)
        logits = packing.read_from_batch.put_back(decoder(hidden))
        logits = (logits if self.added is None else logits.to(dtype)).view(*packing.shape, -1)
        if labels is None:
            return None, logits
        return cross_entropy(logits.flatten(0, 1), labels.reshape(-1), reduction=reduction), logits

    def deferring(
        self, encoded: Encoded, hidden: Tensor, labels: Tensor, dtype: torch.dtype, reduction: str
    ) -> tuple[Tensor, Tensor]:
        packing, decoder = encoded.batch.packing, self.decoder
        rows, shape = packing.read_from_batch, packing.shape
        targets = labels if rows.taken is None else labels.index_select(0, rows.taken)
        copies = {}
        if isinstance(decoder, Linear):
            (weight,), bias = decoder.weights, (*decoder.biases, None)[0]
            loss = linear_cross_entropy(
                hidden, weight, targets, linear_bias=bias, reduction=reduction
            )
            known, head, classes = hidden, [*self.transform], len(weight)
            tail = [decoder, Cast(dtype)]
            if weight.requires_grad:
                copies[id(weight)] = weight.detach().to(product_dtype(weight), copy=True)
        else:  # it may have dropout, so the logits that the loss saw cannot be computed again
            known, head, tail = decoder(hidden), [*self.transform, decoder], []
            loss, classes = cross_entropy(known, targets, reduction=reduction), known.shape[1]

        def redo(known: Tensor) -> tuple[Tensor, Tensor]:
            logits = rows.put_back(Chain(tail)(known)).view(*shape, -1)
            return cross_entropy(logits.flatten(0, 1), labels, reduction=reduction), logits

        logits = deferred_logits(encoded, known, head, tail, (*shape, classes), dtype, copies)
        return through_logits(loss, logits, redo, known), logits
