"""The CUDA backend: launch plans for ``csrc/amp``, with 144 tensors in a launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.cuda._gpu import gpu_of
from halfstep.core.cuda._kernel import Kernel, Variant
from halfstep.core.cuda._table import plan_tables, table_fields

_THREADS = 256
_TILE = 16384
_TENSORS = 144  # as many as fit into the 4 KB of a launch's parameters

MEASURE = Kernel(
    "amp/scaled_norms.cu",
    "scaled_norms",
    f"Source* sources[{_TENSORS}]",
    f"Target* targets[{_TENSORS}]",
    "const float* multiplier",
    "float* tile_sums",
    *table_fields(_TENSORS),
)
FINISH = Kernel(
    "amp/add_tile_sums.cu",
    "add_tile_sums",
    "const float* tile_sums",
    "float* norms",
    *table_fields(_TENSORS),
    "int first_tensor",
)
REFRESH = Kernel(
    "amp/refresh.cu",
    "refresh",
    f"float* masters[{_TENSORS}]",
    f"const Weight* weights[{_TENSORS}]",
    *table_fields(_TENSORS),
)


def measure_variant(source: torch.dtype, target: torch.dtype | None) -> Variant:
    return MEASURE.variant(
        _THREADS, Source=source, Target=target or source, kHasTarget=target is not None, kTile=_TILE
    )


def finish_variant() -> Variant:
    return FINISH.variant(_THREADS, kTile=_TILE)


def scaled_norms(
    sources: Sequence[Tensor], targets: Sequence[Tensor], multiplier: Tensor | None
) -> Tensor:
    gpu, device = gpu_of(sources[0]), sources[0].device
    variant = measure_variant(sources[0].dtype, targets[0].dtype if targets else None)
    finish = finish_variant()
    gpu.load(finish)  # before a source is unscaled in place

    tables = plan_tables(sources, _TILE, _TENSORS)
    tiles = max(table.blocks for table in tables)
    tile_sums = torch.empty(tiles, 2, dtype=torch.float32, device=device)
    norms = torch.empty(len(sources), dtype=torch.float32, device=device)
    for table in tables:
        pointers = (*table.pointers(sources, targets), multiplier, tile_sums)
        gpu.launch(variant, table.blocks, pointers, table.scalars)
        count = table.stop - table.start
        gpu.launch(finish, count, (tile_sums, norms), (*table.scalars, table.start))
    return norms


def refresh(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    gpu = gpu_of(weights[0])
    variant = REFRESH.variant(_THREADS, Weight=weights[0].dtype, kTile=_TILE)
    for table in plan_tables(weights, _TILE, _TENSORS):
        gpu.launch(variant, table.blocks, table.pointers(masters, weights), table.scalars)
