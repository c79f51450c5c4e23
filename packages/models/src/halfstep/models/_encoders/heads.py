"""Heads keep the library's forward, and tell their encoder which rows they will read."""

import functools
import sys
from typing import Any

from torch import nn

from halfstep.core.subclass import original_class
from halfstep.models._arguments import named_arguments
from halfstep.models._bypass import Obstacle, check_known, class_name_of, is_watched, part_at
from halfstep.models._encoders import base
from halfstep.models._encoders.packing import EVERYTHING, Reads
from halfstep.models._encoders.word_head import predict_words, read_word_head
from halfstep.models._families import ENCODERS
from halfstep.models._families._shared import Reading, WordHead
from halfstep.models._fusion import Fusion
from halfstep.models._known_code import qualified_name, why_unknown

_HEADS = {
    family.qualified(name): head for family in ENCODERS for name, head in family.heads.items()
}


def fuse_head(original: type[nn.Module]) -> dict[str, Any]:
    """Pickled models refer to this function by name."""
    if why_unknown(original):
        return {}
    known = original.forward  # another library may patch the class later
    head, name_arguments = _HEADS[qualified_name(original)], named_arguments(known)

    @functools.wraps(known)  # trainers read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not base.is_eager():
            return original.forward(self, *args, **kwargs)
        reads = EVERYTHING
        if original.forward is known and (arguments := name_arguments(args, kwargs)) is not None:
            if isinstance(head, WordHead):
                outputs = sys.modules[original.__module__]
                if output := predict_words(self, head, arguments, outputs):
                    return output
            reads = _reads(self, head, arguments)
        request = base.Request(self.base_model, reads)
        token = base.head_request.set(request)
        try:
            output = original.forward(self, *args, **kwargs)
        finally:
            base.head_request.reset(token)
        if request.call and not reads.first and not reads.padding:
            # A frozen encoder's output gets no gradient, so the logits are watched too.
            fields = output if isinstance(output, tuple) else output.values()
            logits = next(field for field in fields if field.dim())
            request.call.watch.look_at(logits, request.call.packing.read_from_batch)
        return output

    return {"forward": forward}


def _reads(model: Any, head: Reading | WordHead, arguments: dict[str, Any]) -> Reads:
    try:
        _check_head(model, head)
    except Obstacle:
        return EVERYTHING
    if head is Reading.SUMMARY:
        is_first = getattr(model.sequence_summary, "summary_type", None) == "first"
        head = Reading.FIRST if is_first else Reading.ALL
    if head is Reading.ALL:
        return EVERYTHING
    if head in (Reading.FIRST, Reading.CLASSIFIER):  # a hook may look at the other tokens
        return Reads(first=True, tokens=any(map(is_watched, model.children())))
    return Reads(tokens=True, labels=None if head is Reading.TOKENS else arguments.get("labels"))


def _check_head(model: Any, head: Reading | WordHead) -> None:
    encoder = model.base_model
    if qualified_name(original_class(encoder)) not in base.FAMILIES or "forward" in vars(encoder):
        raise Obstacle(f"{type(encoder).__name__} is not the encoder that halfstep knows")
    for name, child in model.named_children():
        if child is not encoder:
            check_known(name, child, unwatched=False)
    if head is Reading.CLASSIFIER:
        name = class_name_of(part_at(model, "classifier"))
        if not name.endswith("ClassificationHead"):
            raise Obstacle(f"its classifier is a {name}, which may read any token")


def _check(model: Any) -> None:
    _check_head(model, head := _HEADS[qualified_name(original_class(model))])
    base.read_layers(model.base_model)
    if isinstance(head, WordHead):
        read_word_head(model, head)


def _gain(head: Reading | WordHead) -> str:
    if isinstance(head, WordHead):
        return "skips padding, and predicts only labelled tokens, by linear cross-entropy"
    if head in (Reading.FIRST, Reading.CLASSIFIER):
        return "skips padding, and runs the last layer on the first token only"
    return {
        Reading.SUMMARY: "skips what its summary does not read",
        Reading.ALL: "keeps its padding, which its loss reads",
    }.get(head, "skips padding")


FUSIONS = {name: Fusion(_gain(head), fuse_head, _check) for name, head in _HEADS.items()}
