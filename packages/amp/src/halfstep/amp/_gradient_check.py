"""The global gradient norm, and with it the decision to take or skip a step."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.amp._torch import dtype_for_squares
from halfstep.amp.tensor_norms import Norms, scaled_norms
from halfstep.core.tensors import is_distributed, moved, placed_like

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class GradientCheck(NamedTuple):
    """What one step's gradients came to. Both scalars are on the scaler's device."""

    norm: Tensor
    skipped: Tensor
    evidence: list[tuple[list[Tensor], Norms]]  # parameters, and their norms on this rank

    def culprits(self) -> list[Tensor]:
        """The parameters whose gradients were not finite. This waits for the device."""
        return [
            params[index]
            for params, norms in self.evidence
            for index, finite in enumerate(norms.in_order().isfinite().tolist())
            if not finite
        ]


def gradients_of(params: list[Tensor]) -> dict[Tensor, Tensor]:
    """The gradients that exist, each in a form in which all of its terms have been added up."""
    gradients = {}
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if grad.is_sparse:
            param.grad = grad = grad.coalesce()
        elif is_distributed(param):
            param.grad = grad = placed_like(grad, param)
        gradients[param] = grad
    return gradients


def check_gradients(
    gradients: Mapping[Tensor, Tensor],
    multiplier: Tensor | None,
    targets: Mapping[Tensor, Tensor] | None,
    device: torch.device,
    group: "ProcessGroup | None",
) -> GradientCheck:
    """Measure ``gradient * multiplier`` for each parameter, storing the products in ``targets``.

    Under torch.distributed every rank of ``group`` must call this, with gradients or without.
    """
    by_shards: dict[int, list[Tensor]] = {}
    for param in gradients:
        by_shards.setdefault(_shard_count(param) if is_distributed(param) else 1, []).append(param)

    wide = dtype_for_squares(device)
    evidence, norms = [], {}
    for shards, params in by_shards.items():
        sources = (
            list(gradients.values()) if len(by_shards) == 1 else [gradients[p] for p in params]
        )
        measured = scaled_norms(
            sources, [targets[p] for p in params] if targets else None, multiplier
        )
        evidence.append((params, measured))
        norms[shards] = torch.linalg.vector_norm(moved(measured.values, device).to(wide))

    norm = norms.pop(1) if 1 in norms else torch.zeros((), dtype=wide, device=device)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        norm = _norm_over_ranks(norm, norms, group)
    norm = norm.float()
    return GradientCheck(norm, (norm < math.inf).logical_not_(), evidence)


def _shard_count(param: Tensor) -> int:
    mesh, placements = param.device_mesh, param.placements  # type: ignore[attr-defined]
    return math.prod(mesh.size(dim) for dim, how in enumerate(placements) if not how.is_replicate())


def _norm_over_ranks(
    whole: Tensor, sharded: dict[int, Tensor], group: "ProcessGroup | None"
) -> Tensor:
    """Add the shards of all ranks to the norm of this rank's whole tensors, in one all-reduce."""
    ranks = dist.get_world_size(group)
    # Whole tensors add nothing to the sum, or NaN if they overflowed: then every rank skips.
    squares = whole.float().mul(0).to(whole.dtype)
    for shards, norm in sharded.items():
        squares += norm.square() * (shards / ranks)  # ranks / shards ranks hold the same shard
    if dist.get_backend(group) == "nccl" and not squares.is_cuda:
        squares = squares.cuda()
    dist.all_reduce(squares, group=group)
    return (whole.square() + moved(squares, whole.device)).sqrt()
