"""Dropout's random numbers on a CPU's PyTorch path, where Philox and ``F.dropout`` are slow."""

import torch
from torch import Tensor


def cpu_draws(shape: torch.Size, seed: Tensor | None = None) -> Tensor:
    """A uniform int16 for each element, from torch's generator unless there is a ``seed``.

    One seed gives a matrix's first rows the same draws, however many rows follow.
    """
    generator = None if seed is None else torch.Generator("cpu").manual_seed(int(seed))
    bits = torch.empty(-(-shape.numel() // 4), dtype=torch.int64, device="cpu")
    bits.random_(-(2**63), None, generator=generator)
    return bits.view(torch.int16)[: shape.numel()].view(shape)
