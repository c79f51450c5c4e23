"""The backends of amp's one op, which unscales gradients and takes their norms."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from halfstep.amp import _cuda, _simd, _torch
from halfstep.core._family import Family, probe_values


class AmpBackend(Protocol):
    def measure(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], multiplier: Tensor | None
    ) -> Tensor:
        """Return the L2 norm of each ``source * multiplier``, as a vector of at least fp32.

        A norm is finite unless an element is not, or the norm itself is out of range: squares do
        not overflow. ``targets`` receive the products; the list may be empty, and a target may be
        its source. All tensors are contiguous and on one device, each list has one dtype, and
        ``multiplier`` is an fp32 scalar.
        """


def _probe(backend: AmpBackend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    sources = [probe_values(size, seed=size, device=device, dtype=dtype) for size in (2053, 7)]
    targets = [torch.zeros_like(source, dtype=torch.float32) for source in sources]
    multiplier = torch.full((), 0.25, dtype=torch.float32, device=device)
    norms = backend.measure(sources, targets, multiplier)
    sources[1][3:4].fill_(float("inf"))
    return [norms, *targets, backend.measure(sources, [], None).isfinite()]


FAMILY: Family[AmpBackend] = Family("amp", {"torch": _torch, "cuda": _cuda, "simd": _simd}, _probe)
