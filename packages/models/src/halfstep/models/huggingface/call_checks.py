"""Checks that the fused forwards support a call's tensors. Each raises CannotFuse if not."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.huggingface.arguments import Arguments
from halfstep.models.layers.plan import Reads
from halfstep.models.layers.refusal import CannotFuse


def checked_shape(
    arguments: Arguments, labels: Tensor | None
) -> tuple[tuple[int, int], torch.device]:
    """The batch's shape and device, if the fused forward supports these arguments."""
    ids, embeds, mask = map(arguments.get, ("input_ids", "inputs_embeds", "attention_mask"))
    input: Any = embeds if ids is None else ids
    if type(input) not in ORDINARY_TYPES or (ids is None) == (embeds is None):
        raise CannotFuse("the call has no plain input")
    shape, device = input.shape if embeds is None else input.shape[:-1], input.device
    if len(shape) != 2 or not shape.numel() or device.type not in ("cpu", "cuda"):
        raise CannotFuse("the input is not a batch on a CPU or a GPU")
    if mask is not None and not (is_plain_on(mask, device) and mask.shape == shape):
        raise CannotFuse("the mask is not one value for each token")
    if labels is not None and not (
        is_plain_on(labels, device)
        and labels.numel() == shape.numel()
        and labels.dtype == torch.int64
    ):
        raise CannotFuse("the labels are not one index for each token")
    return (shape[0], shape[1]), device


def is_plain_on(value: Any, device: torch.device) -> bool:
    return type(value) in ORDINARY_TYPES and value.device == device and not value.requires_grad


def check_positions(positions: Any, shape: tuple[int, int], device: torch.device) -> None:
    if positions is None:
        return
    if not (is_plain_on(positions, device) and positions.shape in (shape, (1, shape[1]))):
        raise CannotFuse("the positions are not one for each token")


def check_window(mask: Tensor | None, reads: Reads, window: tuple[int, int]) -> None:
    """Refuse a call that shows a row with no key in its window.

    There eager attention averages all values, the padding's too, where the others give zeros.
    """
    if mask is None:
        return
    before, after = (min(reach, mask.shape[1]) for reach in window)
    so_far = F.pad(mask.long(), (before + 1, after)).cumsum(1)
    is_blind = so_far[:, before + 1 + after :] == so_far[:, : mask.shape[1]]
    if not (reads.padding or reads.padding_later):
        is_read = torch.zeros_like(is_blind)
        is_read[:, 0] = reads.first
        if reads.labels is not None:
            is_read |= reads.labels.reshape(mask.shape) >= 0
        is_blind &= is_read
    if is_blind.any():
        raise CannotFuse("some padding has no real token in its window")
