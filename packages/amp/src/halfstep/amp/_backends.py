"""The backends of amp's ops on many tensors: unscaling with norms, and refreshing masters."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from halfstep.amp import _cuda, _simd, _torch
from halfstep.core.backends import Backends, probe_values


class AmpBackend(Protocol):
    def scaled_norms(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], multiplier: Tensor | None
    ) -> Tensor:
        """Return the L2 norm of each ``source * multiplier``, as a vector of at least fp32.

        A norm is finite unless an element is not, or the norm itself is out of range: squares do
        not overflow. ``targets`` receive the products; the list may be empty, and a target may be
        its source. All tensors are contiguous and on one device, each list has one dtype, and
        ``multiplier`` is an fp32 scalar.
        """

    def refresh(self, masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Copy each element of a 16-bit weight that differs from its rounded master into that."""


def _probe(backend: AmpBackend, device: torch.device, use: tuple[Any, ...]) -> list[Tensor]:
    """``use`` names a function, then the dtypes that it reads and writes."""
    function, read, written = use
    sources = [probe_values(size, seed=size, device=device, dtype=read) for size in (2053, 7)]
    if function == "refresh":
        master = sources[0].float() * (1 + 2**-14)  # it still rounds to its weight
        master[5::7].zero_()
        backend.refresh([master], sources[:1])
        return [master]
    targets = [torch.zeros_like(source, dtype=written) for source in sources if written]
    multiplier = torch.full((), 0.25, dtype=torch.float32, device=device)
    norms = backend.scaled_norms(sources, targets, multiplier)
    results = [norms, *(target.clone() for target in targets)]
    sources[1][3:4].fill_(float("inf"))
    return [*results, backend.scaled_norms(sources, targets, None).isfinite()]


BACKENDS: Backends[AmpBackend] = Backends(
    "amp", {"torch": _torch, "cuda": _cuda, "simd": _simd}, _probe
)
