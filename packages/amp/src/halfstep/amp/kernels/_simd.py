"""The SIMD backend: one call for all tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.amp.kernels import _torch
from halfstep.amp.kernels.rules import Rules
from halfstep.core.simd import Library

LIBRARY = Library("amp")


def scaled_norms(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    multiplier: Tensor | None,
    inverts: bool = False,
) -> Tensor:
    norms = torch.empty(len(sources), dtype=torch.float32, device="cpu")
    LIBRARY.call("scaled_norms", sources, targets, multiplier, inverts, norms)
    return norms


def decide(
    norms: Tensor, earlier_norm: Tensor | None, scale: Tensor | None, max_norm: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    total, found_inf, divisor = norms.new_empty(()), norms.new_empty(()), norms.new_empty(())
    limit = -1 if max_norm is None else max_norm
    skips = LIBRARY.call("decide", norms, earlier_norm, scale, limit, total, found_inf, divisor)
    skipped = torch.tensor(bool(skips), device="cpu")
    return total, skipped, found_inf, None if scale is None and max_norm is None else divisor


def move_scale(
    scale: Tensor, good_steps: Tensor, stalled_steps: Tensor, skipped: Tensor, rules: Rules
) -> Tensor:
    # The binding takes no int32, so the counters go as their bits.
    counters = good_steps.view(torch.float32), stalled_steps.view(torch.float32)
    copy = torch.empty_like(scale)
    LIBRARY.call("move_scale", scale, *counters, copy, bool(skipped), *rules.for_kernels())
    return copy


# A kernel would be no faster here: PyTorch's version already reads each weight just once.
refresh = _torch.refresh
