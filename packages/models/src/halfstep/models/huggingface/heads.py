"""Task heads keep transformers' forward, and tell their encoder which rows they will read."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from halfstep.models.huggingface.encoder import Encoder, reading
from halfstep.models.huggingface.fusion import Call, Fusion, can_defer, fusion_of
from halfstep.models.huggingface.guards import (
    check_known,
    class_name_of,
    has_hooks,
    walk,
    why_unknown_module,
)
from halfstep.models.layers.deferred import through_logits
from halfstep.models.layers.deferred_logits import deferred_logits
from halfstep.models.layers.parts import Called
from halfstep.models.layers.plan import EVERYTHING, Reads
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.layers.stack import Encoded


class Rows(enum.Enum):
    """Which rows of the last layer a head reads."""

    FIRST = enum.auto()
    POOLED = enum.auto()  # the real tokens, and it has no output for each
    TOKENS = enum.auto()  # the real tokens, and it has logits for each token
    LABELLED = enum.auto()  # the same, and its loss also reads any padding that has a label
    ALL = enum.auto()


class HeadRead(NamedTuple):
    rows: Rows
    is_watched: bool  # whether a hook may look at any token
    is_encoder_known: bool


@dataclasses.dataclass(frozen=True)
class Head(Fusion[HeadRead]):
    """How to run a model with a head.

    Args:
        rows: those that it reads, or a function that tells from the model.
        per_token: the modules from the encoder's output to each token's logits, if it has those.
    """

    rows: Rows | Callable[[Any], Rows]
    per_token: tuple[str, ...] = ()

    def read(self, module: Any) -> HeadRead:
        encoder = module.base_model
        if not isinstance(fusion_of(encoder), Encoder) or "forward" in vars(encoder):
            raise CannotFuse(f"{type(encoder).__name__} is not the encoder that halfstep knows")
        for name, child in module.named_children():
            if child is not encoder:
                check_known(name, child, no_hooks=False)
        rows = self.rows if isinstance(self.rows, Rows) else self.rows(module)
        is_watched = any(map(has_hooks, self.watched(module)))
        return HeadRead(rows, is_watched, not why_unknown_module(encoder))

    def watched(self, module: Any) -> list[Any]:
        encoder = module.base_model  # which watches its own parts
        return [encoder, *walk(*(child for child in module.children() if child is not encoder))]

    def prepare(self, module: Any, call: Call) -> Callable[[], Any]:
        labels = call.arguments.get("labels")
        reads = self._reads(self.recall(module), labels, labels is not None and can_defer(module))
        return functools.partial(self._output, module, call, reads)

    def fallback(self, module: Any, call: Call) -> Any:
        """A head that is not known may read padding, even with keep_padding=False."""
        return run_head(module, call, EVERYTHING)[0]

    def describe(self, module: Any) -> str:
        reads = self._reads(self.recall(module), None, trains=True)
        return encoder_of(module).describe(module.base_model, reads)

    def _reads(self, read: HeadRead, labels: Any, trains: bool) -> Reads:
        """``trains`` is True when training on the model's own loss."""
        if read.rows is Rows.ALL:
            return EVERYTHING
        if read.rows is Rows.FIRST:
            return Reads(first=True, tokens=read.is_watched)
        if read.rows is Rows.POOLED:
            return Reads(tokens=True, masks_padding=not read.is_watched)
        defers = trains and bool(self.per_token) and read.is_encoder_known and not read.is_watched
        labels = labels if read.rows is Rows.LABELLED else None
        return Reads(tokens=True, labels=labels, padding_later=defers)

    def _output(self, module: Any, call: Call, reads: Reads) -> Any:
        output, encoded = run_head(module, call, reads)
        if encoded is None or not encoded.is_partial:
            return output
        # A token classifier, whose logits at the padding are computed when they are read.
        loss, partial = output[:2]
        head = [Called([getattr(module, name)]) for name in self.per_token]
        rows = partial.reshape(partial.shape[:2].numel(), -1)
        known = encoded.batch.packing.read_from_batch.take(rows)
        logits = deferred_logits(encoded, known, head, [], partial.shape, partial.dtype)
        loss = through_logits(loss, logits, lambda *both: both, loss, partial)
        if isinstance(output, tuple):
            return loss, logits, *output[2:]
        output.loss, output.logits = loss, logits
        return output


def run_head(model: Any, call: Call, reads: Reads) -> tuple[Any, Encoded | None]:
    """Run transformers' forward. Returns its output, and the encoder's if that ran fused."""
    with reading(model.base_model, reads) as request:
        return call.forward(model, *call.args, **call.kwargs), request.encoded


def encoder_of(model: Any) -> Encoder:
    """The fusion of a head's encoder, which ``Head.read`` has checked."""
    return fusion_of(model.base_model)  # type: ignore[return-value]


def first_by_classifier(model: Any) -> Rows:
    """For a head whose ``classifier`` is given every token, and takes the first."""
    if not (name := class_name_of(model.classifier)).endswith("ClassificationHead"):
        raise CannotFuse(f"its classifier is a {name}, which may read any token")
    return Rows.FIRST
