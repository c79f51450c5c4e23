"""The user's choice of ``keep_padding``, which each encoder holds, and what it means for a call."""

import contextvars

from torch import nn

from halfstep.models.huggingface.fusion import memo_of
from halfstep.models.layers.packing import Packing
from halfstep.models.layers.plan import EVERYTHING, Reads
from halfstep.models.layers.refusal import CannotFuse

_CHOICE = "_halfstep_keep_padding"

# An encoder whose present caller masks the padding in every output, whatever the user chose.
masked_encoder = contextvars.ContextVar[nn.Module | None]("masked_encoder", default=None)


def set_keep_padding(encoder: nn.Module, keep_padding: bool) -> None:
    vars(encoder)[_CHOICE] = keep_padding


def choice_of(encoder: nn.Module) -> bool | None:
    return vars(encoder).get(_CHOICE)


def masks_padding(encoder: nn.Module) -> bool:
    """Whether the user has said that padding is not needed."""
    return choice_of(encoder) is False


def with_padding(encoder: nn.Module, reads: Reads) -> Reads:
    """Add padding to ``reads`` if an output has a row per token, unless the user masks it."""
    keeps = choice_of(encoder)
    if keeps is False or masked_encoder.get() is encoder:
        return reads._replace(padding_later=False)
    is_shown = (reads.tokens and not reads.masks_padding) or reads.padding_later
    return EVERYTHING if is_shown and (keeps or not reads.padding_later) else reads


def note_batch(encoder: nn.Module, packing: Packing) -> None:
    memo = memo_of(encoder)
    memo.padding_share, memo.refusal = 1 - sum(packing.keys) / packing.size, None


def note_refusal(module: nn.Module, reason: CannotFuse) -> None:
    memo = memo_of(module)  # if it has no reading, the report says why by itself
    memo.refusal = str(reason) if memo.reading else None


def describe_padding(encoder: nn.Module, reads: Reads) -> str:
    """For the report: what becomes of padding in training, and what False would save."""
    keeps, share = choice_of(encoder), memo_of(encoder).padding_share
    if reads.padding:
        return "computes padding, which its head may read; keep_padding=False would save nothing"
    if keeps is False:
        return "skips padding in every output (keep_padding=False)"
    saving = "the layers' work on padding"
    if share is not None:
        saving += f", {share:.0%} of the last batch"
    reads = with_padding(encoder, reads)
    if reads.padding:
        reason = "keep_padding=True" if keeps else "its outputs show it"
        return f"computes padding ({reason}); keep_padding=False would save {saving}"
    if reads.padding_later:
        return (
            "skips padding under its own loss in training, and computes it if the logits are read; "
            f"keep_padding=False would save a copy of the weights there, and elsewhere {saving}"
        )
    return "skips padding, which no output shows; keep_padding=False would save nothing"
