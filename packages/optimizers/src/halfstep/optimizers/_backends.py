"""The backends of Adam."""

from typing import Any, Protocol

import torch
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.optimizers import _cuda, _simd, _torch
from halfstep.optimizers._arguments import Columns, Settings


class AdamBackend(Protocol):
    def adam(self, columns: Columns, settings: Settings) -> None:
        """Count one step and update weights, moments and copies in place, unless it is skipped."""


def _probe(backend: AdamBackend, device: torch.device, use: tuple[Any, ...]) -> list[Tensor]:
    """``use`` has the dtypes of the weights, the gradients and the copies, then ``refresh``."""

    def values(seed: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [probe_values(size, seed=seed, device=device, dtype=dtype) for size in (2053, 7)]

    def scalar(value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=device)

    weight_dtype, grad_dtype, copy_dtype, refresh = use
    columns = Columns(
        weights=values(0, weight_dtype),
        grads=values(1, grad_dtype),
        exp_avgs=values(2),
        exp_avg_sqs=[value.square() + 0.5 for value in values(3)],
        copies=values(0, copy_dtype) if copy_dtype else [],
        steps=[scalar(3.0), scalar(40.0)],
    )
    settings = Settings(0.5, 0.8, 0.9, 1e-3, 0.1, grad_scale=scalar(0.5), refresh=refresh)
    backend.adam(columns, settings)
    return [tensor for column in columns for tensor in column]


BACKENDS: Backends[AdamBackend] = Backends(
    "Adam", {"torch": _torch, "cuda": _cuda, "simd": _simd}, _probe
)
