"""Computes the rows that a forward left out, when a deferred output is read."""

import collections
from collections.abc import Iterator

import torch
from torch import Tensor

from halfstep.models.layers.packing import Selection
from halfstep.models.layers.stack import Encoded, Runner, draw_seeds


class Completion:
    """Runs the layers that ``encode`` kept, on the rows that it left out.

    Those rows attend to the inputs that the others had then, so the two agree under dropout.
    """

    def __init__(self, encoded: Encoded) -> None:
        self._encoded, batch = encoded, encoded.batch
        self._rest = rest = batch.packing.rest(with_padding=encoded.embedded is not None)
        self._runner = Runner(batch._replace(packing=rest.packing), encoded.product_dtype)
        self._seeds = draw_seeds([each.layer for each in encoded.kept], batch.packing.device)

    def inputs(self) -> Iterator[Tensor]:
        """Each kept layer's input on all rows, packed as ``padded`` expects."""
        kept, embedded, rest = self._encoded.kept, self._encoded.embedded, self._rest
        if embedded is None or not self._encoded.batch.packing.skips_padding:
            yield from (each.input for each in kept)
            return
        skipped = rest.skipped_from_batch.take(embedded)
        for index, each in enumerate(kept):
            yield (whole := rest.merged.take(torch.cat([each.input, skipped])))
            if each is not kept[-1]:
                skipped = self._run(index, rest.skipped_from_packed, whole)

    def padded(self, rows: Tensor) -> Tensor:
        """From rows like those of ``inputs`` to the flattened batch."""
        return self._rest.packing.from_batch.put_back(rows)

    def unread(self) -> tuple[Tensor, Selection]:
        """The last layer's output on the rows that were not read.

        The selection places the read rows, followed by these, in the batch.
        """
        kept, embedded, rest = self._encoded.kept, self._encoded.embedded, self._rest
        if not kept:
            assert embedded is not None
            return rest.packing.read_from_batch.take(embedded), rest.from_batch
        (whole,) = collections.deque(self.inputs(), maxlen=1)
        return self._run(-1, rest.packing.read_from_packed, whole), rest.from_batch

    def _run(self, index: int, rows: Selection, whole: Tensor) -> Tensor:
        layer, seeds = self._encoded.kept[index].layer, self._seeds[index]
        return self._runner.run(layer, seeds, rows, None, whole, *self._encoded.shared)
