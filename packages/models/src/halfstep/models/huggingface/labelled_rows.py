"""A decoder's output on the rows that have a label, for a trainer that has its own head."""

from typing import Any, NamedTuple

from torch import Tensor

from halfstep.models.huggingface.encoder import reading
from halfstep.models.layers.plan import IGNORED, Reads

__all__ = ["LabelledRows", "labelled_rows"]


class LabelledRows(NamedTuple):
    output: Any  # the decoder's own. Its ``last_hidden_state`` is right only at ``places``
    hidden: Tensor  # [rows, features], after the final norm
    places: Tensor  # int64 [rows], in the flattened batch: each label's, and maybe some more


def labelled_rows(
    decoder: Any, targets: Tensor, *args: Any, refusal: str | None = None, **kwargs: Any
) -> LabelledRows:
    """Call a model with no head. If it is fused, it skips the work that no label depends on.

    ``targets`` is [sequences, length]: what each position predicts, or -100. With a ``refusal``,
    which is a reason for the report, transformers' own layers run.
    """
    with reading(decoder, Reads(labels=targets), refusal) as request:
        output = decoder(*args, **kwargs)
    hidden = output[0].flatten(0, 1)
    if len(hidden) != targets.numel():
        raise ValueError(f"there are {targets.numel()} labels for {len(hidden)} positions")
    if request.encoded is None:
        places = (targets.flatten() != IGNORED).nonzero()[:, 0].to(hidden.device)
    elif (taken := request.encoded.batch.packing.read_from_batch.taken) is None:
        return LabelledRows(output, hidden, request.encoded.batch.packing.indices)
    else:
        places = taken
    return LabelledRows(output, hidden.index_select(0, places), places)
