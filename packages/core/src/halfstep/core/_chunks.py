"""How the PyTorch paths widen 16-bit data without holding an fp32 copy of all of it."""

import torch
from torch import Tensor

# On a CPU a chunk and its temporaries stay in cache; elsewhere launches cost more than traffic.
_CPU_CHUNK_ELEMENTS = 1 << 19
_ACCELERATOR_CHUNK_ELEMENTS = 1 << 24


def chunk_elements(device: torch.device) -> int:
    if device.type != "cpu":
        return _ACCELERATOR_CHUNK_ELEMENTS
    return _CPU_CHUNK_ELEMENTS * max(1, torch.get_num_threads() // 2)


def row_chunks(matrix: Tensor) -> list[slice]:
    rows, width = matrix.shape
    step = max(1, chunk_elements(matrix.device) // max(1, width))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def sum_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that sums are taken in: fp32, unless an operand is wider."""
    wide = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if wide else torch.float32
