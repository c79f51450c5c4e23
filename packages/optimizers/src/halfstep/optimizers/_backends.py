"""The backends of Adam."""

from typing import Protocol

import torch
from torch import Tensor

from halfstep.core._family import Family, probe_values
from halfstep.optimizers import _cuda, _simd, _torch
from halfstep.optimizers._arguments import Columns, Settings


class AdamBackend(Protocol):
    def adam(self, columns: Columns, settings: Settings) -> None:
        """Count one step and update weights, moments and copies in place, unless it is skipped."""


def _probe(backend: AdamBackend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    def values(seed: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [probe_values(size, seed=seed, device=device, dtype=dtype) for size in (2053, 7)]

    def scalar(value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=device)

    has_masters = dtype != torch.float32
    columns = Columns(
        weights=values(0),
        grads=values(1, dtype),
        exp_avgs=values(2),
        exp_avg_sqs=[value.square() + 0.5 for value in values(3)],
        copies=values(0, dtype) if has_masters else [],
        steps=[scalar(3.0), scalar(40.0)],
    )
    settings = Settings(0.5, 0.8, 0.9, 1e-3, 0.1, grad_scale=scalar(0.5), refresh=has_masters)
    backend.adam(columns, settings)
    return [tensor for column in columns for tensor in column]


FAMILY: Family[AdamBackend] = Family(
    "Adam", {"torch": _torch, "cuda": _cuda, "simd": _simd}, _probe
)
