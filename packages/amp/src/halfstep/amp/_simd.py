"""The SIMD backend: one call for all tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.amp import _torch
from halfstep.core.simd import Library

LIBRARY = Library("amp")


def scaled_norms(
    sources: Sequence[Tensor], targets: Sequence[Tensor], multiplier: Tensor | None
) -> Tensor:
    norms = torch.empty(len(sources), dtype=torch.float32, device="cpu")
    LIBRARY.call("scaled_norms", sources, targets, multiplier, norms)
    return norms


# A kernel would be no faster here: PyTorch's version already reads each weight just once.
refresh = _torch.refresh
