"""The functions that each backend has, and the input that checks one against another."""

from typing import Protocol

import torch
from torch import Tensor

from halfstep.core._family import Family, probe_values
from halfstep.normalization import _cuda, _simd, _torch
from halfstep.normalization._operands import Gradients, Operands


class NormBackend(Protocol):
    def forward(self, operands: Operands) -> tuple[Tensor, Tensor]:
        """Return the output and the stats, as ``empty_outputs`` lays them out."""

    def infer(self, operands: Operands) -> Tensor:
        """Return the output alone. On a GPU, allocating stats is a tenth of a small call."""

    def backward(
        self, operands: Operands, stats: Tensor, grad: Tensor, weight_grad: bool, bias_grad: bool
    ) -> Gradients:
        """Return what ``empty_gradients`` lays out, for a contiguous ``grad`` of the output."""


def _probe(backend: NormBackend, device: torch.device, dtype: torch.dtype) -> list[Tensor | None]:
    width = 1048  # spans warps, and leaves the last slot partly empty
    input, residual, grad = probe_values(3, 5, width, seed=0, device=device, dtype=dtype)
    weight, bias = probe_values(2, width, seed=1, device=device, dtype=dtype)
    seed = torch.full((1,), 0x123456789ABCDEF, device=device)
    operands = Operands(input, residual, weight, bias, seed, width, 1e-5, 0.25, True)
    output, stats = backend.forward(operands)
    return [output, stats, *backend.backward(operands, stats, grad, True, True)]


FAMILY = Family[NormBackend](
    "normalization", {"torch": _torch, "cuda": _cuda, "simd": _simd}, _probe
)
