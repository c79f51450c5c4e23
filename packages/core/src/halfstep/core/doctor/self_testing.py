"""Helpers for a package's ``self_test.py``, whose ``run(device)`` the doctor calls."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfstep.core.backends import probe_values

__all__ = ["Pairs", "both_passes", "fp16_values", "in_float64"]

Pairs = list[tuple[Tensor, Tensor]]  # results, each with its float64 reference on the CPU
_Function = Callable[..., Tensor]


def both_passes(op: _Function, reference: _Function, inputs: list[Tensor]) -> Pairs:
    """Pair the output and gradients of ``op`` with those of ``reference`` on float64 inputs."""
    sides = []
    for function, leaves in [(op, inputs), (reference, list(map(in_float64, inputs)))]:
        output = function(*(leaf.requires_grad_() for leaf in leaves))
        grad = fp16_values(output.device, *output.shape, seed=2).to(output.dtype)
        sides.append([output, *torch.autograd.grad(output, leaves, grad)])
    return list(zip(*sides, strict=True))


def fp16_values(device: torch.device, *shape: int, seed: int = 0) -> Tensor:
    return probe_values(*shape, seed=seed, device=device, dtype=torch.float16)


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()
