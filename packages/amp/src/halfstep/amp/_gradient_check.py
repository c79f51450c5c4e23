"""The global gradient norm, and with it the decision to take or skip a step."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.amp._torch import dtype_for_squares
from halfstep.amp.tensor_norms import Norms, scaled_norms
from halfstep.core.tensors import is_distributed, moved, placed_like

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Who decides together: a process group, None for all ranks, or "alone" for this one.
Ranks: TypeAlias = "ProcessGroup | Literal['alone'] | None"


class GradientCheck(NamedTuple):
    """The norm of one step's gradients, and whether to skip it. Both are on the scale's device."""

    norm: Tensor
    skipped: Tensor
    evidence: list[tuple[list[Tensor], Norms]]  # parameters, and their norms on this rank

    def followed_by(self, later: "GradientCheck") -> "GradientCheck":
        """Two checks of one step as one: either can skip it."""
        norm = torch.where(self.skipped, self.norm, later.norm)
        return GradientCheck(norm, self.skipped | later.skipped, self.evidence + later.evidence)

    def culprits(self) -> list[Tensor]:
        """The parameters whose gradients were not finite. This waits for the device."""
        return [
            params[index]
            for params, norms in self.evidence
            for index, finite in enumerate(norms.in_order().isfinite().tolist())
            if not finite
        ]


def gradients_of(params: list[Tensor]) -> dict[Tensor, Tensor]:
    """The gradients that exist. Sparse ones are coalesced, and partial sums over ranks added up."""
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
    ranks: Ranks,
) -> GradientCheck:
    """Measure ``gradient * multiplier`` for each parameter, storing the products in ``targets``.

    Under torch.distributed each of ``ranks`` must call this, with gradients or without.
    """
    by_shards: dict[int, list[Tensor]] = {}
    for param in gradients:
        shards = _shard_count(param) if is_distributed(param) and ranks != "alone" else 1
        by_shards.setdefault(shards, []).append(param)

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
    if (
        ranks != "alone"
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size(ranks) > 1
    ):
        norm = _norm_over_ranks(norm, norms, ranks)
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
