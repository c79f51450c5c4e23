"""The functions that each backend has, and the input that checks one against another."""

from typing import Any, Protocol

import torch
from torch import Tensor

from halfstep.core._backend_mode import Backend
from halfstep.core.backends import Backends, probe_values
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


def choose(operands: Operands) -> Backend:
    input, residual, weight, bias, seed, _, _, _, centered = operands
    use = (
        "layer norm" if centered else "RMS norm",
        seed is not None,
        input.dtype,
        None if residual is None else residual.dtype,
        None if weight is None else weight.dtype,
        None if bias is None else bias.dtype,
    )
    return BACKENDS.choose(input, residual, weight, bias, use=use)


def _probe(backend: NormBackend, device: torch.device, use: tuple[Any, ...]) -> list[Tensor | None]:
    def values(seed: int, dtype: torch.dtype | None, *shape: int) -> Any:
        return dtype and probe_values(*shape, seed=seed, device=device, dtype=dtype)

    op, drops, *dtypes = use
    rows, width = 5, 1048  # spans warps, and leaves the last slot partly empty
    operands = Operands(
        input=values(0, dtypes[0], rows, width),
        residual=values(1, dtypes[1], rows, width),
        weight=values(2, dtypes[2], width),
        bias=values(3, dtypes[3], width),
        seed=torch.full((1,), 0x123456789ABCDEF, device=device) if drops else None,
        width=width,
        eps=1e-5,
        p=0.25 if drops else 0.0,
        centered=op == "layer norm",
    )
    output, stats = backend.forward(operands)
    grad = values(4, output.dtype, rows, width)
    return [output, stats, *backend.backward(operands, stats, grad, True, True)]


BACKENDS = Backends[NormBackend](
    "normalization", {"torch": _torch, "cuda": _cuda, "simd": _simd}, _probe
)
