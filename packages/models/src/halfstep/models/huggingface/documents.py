"""Finds the documents of a batch that is packed already, so that attention stays within each.

transformers keeps them apart only on some routes: not with a mask or a cache, and by
``cu_seq_lens_q`` only in flash attention. The call is rewritten into the one form that all respect.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.huggingface.call_checks import check_positions, checked_shape
from halfstep.models.layers.refusal import CannotFuse

# What a collator adds for flash attention. Only the first says anything that the others do not.
PACKED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# A key of the rewritten arguments: [sequences, length] on the CPU, True at each first token.
STARTS = "halfstep_document_starts"


def with_documents(arguments: Arguments, wants_cache: bool) -> Arguments:
    """The arguments of a packed batch, with ``STARTS``, with positions, and with no mask or cache.

    Those of any other batch are returned as they are. Padding becomes documents of one token.
    """
    positions, bounds = arguments.get("position_ids"), arguments.get(PACKED[0])
    if positions is None and bounds is None:
        return arguments
    try:
        shape, device = checked_shape(arguments, None)
        check_positions(positions, shape, device)
    except CannotFuse:
        return arguments
    mask = arguments.get("attention_mask")
    is_real = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    is_later = is_real & (is_real.cumsum(1) > 1)  # than its row's first real token
    is_start = torch.zeros_like(is_real)
    if bounds is not None:
        is_start.view(-1)[_checked_bounds(bounds, is_real)] = True
    is_packed = bool((is_start & is_later).any())
    if positions is not None:
        on_host = positions.cpu().expand(shape)
        is_start |= starts_of(on_host)
        if mask is None and not wants_cache:  # transformers then takes any jump for a document
            is_packed = bool((is_start & is_later).any())
        else:
            is_packed = is_packed or _restart(on_host, is_real, is_later)
    if not is_packed:
        return arguments

    is_start |= ~is_later | ~is_real.roll(1, 1)
    if positions is None:
        columns = torch.arange(shape[1], device="cpu").expand(shape)
        positions = (columns - (columns * is_start).cummax(1).values).to(device)
    elif mask is not None:
        positions = positions.where(mask != 0, int(on_host[is_real].min()))
    changed = {"position_ids": positions, "use_cache": False, STARTS: is_start}
    return {name: each for name, each in arguments.items() if name != "attention_mask"} | changed


def _restart(positions: Tensor, is_real: Tensor, is_later: Tensor) -> bool:
    """Whether the real tokens' positions fall somewhere, and only ever jump to the lowest one."""
    real, is_later = positions[is_real], is_later[is_real]
    steps = real.diff(prepend=real[:1])
    falls = bool((is_later & (steps < 0)).any())
    return falls and bool((real[is_later & (steps != 1)] == real.min()).all())


def starts_of(positions: Tensor) -> Tensor:
    """Where a row begins, or a position does not follow the one before it."""
    return positions.diff(prepend=positions[:, :1]) != 1


def _checked_bounds(bounds: Any, is_real: Tensor) -> Tensor:
    """The places that ``cu_seq_lens_q`` names in the flattened batch."""
    bounds, size = torch.as_tensor(bounds).cpu().long(), is_real.numel()
    is_list = bounds.dim() == 1 and len(bounds) > 1
    if not is_list or bounds[0] != 0 or bounds[-1] > size or (bounds.diff() < 0).any():
        raise ValueError(
            f"cu_seq_lens_q must rise from 0 to at most the batch's {size} tokens, got {bounds}"
        )
    real = is_real.view(-1).nonzero()[:, 0]
    if bounds[-1] == len(real):  # it does not count the padding
        return real[bounds[bounds < len(real)]]
    return bounds[bounds < size]  # type: ignore[no-any-return]
