"""The CUDA backend: launch plans for ``csrc/amp``, with 144 tensors in a launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.cuda import Kernel, gpu_of, plan_tables, table_fields

_THREADS = 256
_TILE = 16384
_TENSORS = 144  # as many as fit into the 4 KB of a launch's parameters
_TABLE = table_fields(_TENSORS)

SCALED_NORMS = Kernel(
    "amp/scaled_norms.cu",
    "scaled_norms",
    f"Source* sources[{_TENSORS}]; Target* targets[{_TENSORS}]",
    f"const float* multiplier; float* tile_sums; {_TABLE}",
)
ADD_TILE_SUMS = Kernel(
    "amp/add_tile_sums.cu",
    "add_tile_sums",
    f"const float* tile_sums; float* norms; {_TABLE}; int first_tensor",
)
REFRESH = Kernel(
    "amp/refresh.cu",
    "refresh",
    f"float* masters[{_TENSORS}]; const Weight* weights[{_TENSORS}]; {_TABLE}",
)


def scaled_norms(
    sources: Sequence[Tensor], targets: Sequence[Tensor], multiplier: Tensor | None
) -> Tensor:
    gpu, device = gpu_of(sources[0]), sources[0].device
    dtypes = dict(Source=sources[0].dtype, Target=(targets or sources)[0].dtype)
    variant = SCALED_NORMS.variant(_THREADS, **dtypes, kHasTarget=bool(targets), kTile=_TILE)
    adding = ADD_TILE_SUMS.variant(_THREADS, kTile=_TILE)
    gpu.load(adding)  # loading may fail, so do it before any gradient is changed

    tables = plan_tables(sources, _TILE, _TENSORS)
    tiles = max(table.blocks for table in tables)
    tile_sums = torch.empty(tiles, 2, dtype=torch.float32, device=device)
    norms = torch.empty(len(sources), dtype=torch.float32, device=device)
    for table in tables:
        pointers = (*table.pointers(sources, targets), multiplier, tile_sums)
        gpu.launch(variant, table.blocks, pointers, table.scalars)
        count = table.stop - table.start
        gpu.launch(adding, count, (tile_sums, norms), (*table.scalars, table.start))
    return norms


def refresh(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    gpu = gpu_of(weights[0])
    variant = REFRESH.variant(_THREADS, Weight=weights[0].dtype, kTile=_TILE)
    for table in plan_tables(weights, _TILE, _TENSORS):
        gpu.launch(variant, table.blocks, table.pointers(masters, weights), table.scalars)
