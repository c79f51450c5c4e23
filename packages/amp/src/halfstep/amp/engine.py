"""The one sequence from scaled gradients to an update: unscale, check, clip, then step or skip.

MixedPrecision, LossScaler and the Apex names are fronts on it. It does a step's work on the
device. What the host keeps, such as the loss scale's rules and the count of steps, is theirs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.amp._distributed import has_process_group
from halfstep.amp._guard import past_the_guard
from halfstep.amp._refresh import refresh
from halfstep.amp._torch import joint_norm
from halfstep.amp.masters import ByParam, Masters
from halfstep.amp.tensor_norms import BACKENDS, Norms, scaled_norms
from halfstep.core.backends import probe_values
from halfstep.core.interrupts import whole_step
from halfstep.core.step_protocol import Handover
from halfstep.core.tensors import fp32_scalar, is_distributed, local_shard, moved, placed_like
from halfstep.core.torch_private import mark_stepped

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["StepEngine", "gradients_of"]

Evidence = list[tuple[list[Tensor], Norms]]  # parameters, and their norms on this rank


class GradientCheck(NamedTuple):
    """The norm of one step's gradients, and whether to skip it. Both are on the scale's device."""

    norm: Tensor
    skipped: Tensor
    evidence: Evidence
    found_inf: Tensor | None = None  # `skipped` as the optimizer's kernel reads it
    divisor: Tensor | None = None  # for the gradients: any scale still in them, and the clipping

    def culprits(self) -> list[Tensor]:
        """The parameters whose gradients were not finite. This waits for the device."""
        return [
            params[index]
            for params, norms in self.evidence
            for index, finite in enumerate(norms.in_order().isfinite().tolist())
            if not finite
        ]


def gradients_of(params: list[Tensor]) -> ByParam:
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


@dataclasses.dataclass
class StepEngine:
    """Steps one optimizer."""

    masters: Masters
    # Who decides on a skip together: a process group, None for all ranks, or this one "alone".
    ranks: "ProcessGroup | Literal['alone'] | None" = None
    unscaled: GradientCheck | None = None  # once this step's gradients have been unscaled
    measured: GradientCheck | None = None  # once they have been checked, but are still scaled

    def has_checked(self) -> bool:
        """Whether a step is under way, so that its gradients take no more backward passes."""
        return self.unscaled is not None or self.measured is not None

    def unscale(
        self, gradients: ByParam, scale: Tensor, max_norm: float | None = None
    ) -> GradientCheck:
        """Put ``gradients / scale`` on the masters, and check them, in one pass."""
        with self.masters.unwatched():
            targets = self.masters.make_targets(gradients)
        self.unscaled = _decide(*self._norms(gradients, scale.device, scale, targets), max_norm)
        return self.unscaled

    def measure(self, gradients: ByParam, scale: Tensor) -> GradientCheck:
        """Check the gradients ahead of ``step``, which then does not. They must not change."""
        if not self.masters.is_fused:
            return self.unscaled or self.unscale(gradients, scale)
        if self.measured is None:  # the optimizer's own pass unscales them, so this one only reads
            self.measured = _decide(*self._norms(gradients, scale.device, scale))
        return self.measured

    def step(
        self, step: Callable[[], Any], scaled: tuple[ByParam, Tensor] | None, max_norm: float | None
    ) -> tuple[GradientCheck, Any]:
        """Check the gradients, then call ``step`` or skip it. Returns the check and its result.

        ``scaled`` is the gradients and their scale, or None if they were unscaled before.
        """
        masters, gradients = self.masters, {}
        if scaled is None:
            # The caller may have changed them since. The first check still counts, because
            # clamping would hide an inf.
            first = cast(GradientCheck, self.unscaled)
            gradients = masters.unscaled_gradients()
            norms, evidence = self._norms(gradients, first.norm.device)
            check = _decide(norms, first.evidence + evidence, max_norm, earlier_norm=first.norm)
        elif not masters.is_fused:
            check = self.unscale(*scaled, max_norm)
            gradients = {param: masters.gradient(param) for param in scaled[0]}
        elif (measured := self.measured) is not None:
            check = _decide(measured.norm, measured.evidence, max_norm, scaled[1])
        else:
            grads, scale = scaled
            check = _decide(*self._norms(grads, scale.device, scale), max_norm, scale)
        self.measured = None
        handover = Handover(check.divisor, check.found_inf, gradients, {}, check.norm, max_norm)
        return check, self.update(step, handover, masters.swapped(), masters.is_fused)

    def update(
        self, step: Callable[[], Any], handover: Handover, swapped: ByParam, fused: bool
    ) -> Any:
        """Call ``step`` with a handover, or do its work for an optimizer that is not ``fused``.

        ``swapped`` has the masters in the optimizer's groups that it may change.
        """
        optimizer = self.masters.optimizer
        with whole_step(optimizer) as whole, past_the_guard(optimizer), self.masters.unwatched():
            whole.start_writing()
            return self._update(step, handover, swapped, fused)

    def _update(
        self, step: Callable[[], Any], handover: Handover, swapped: ByParam, fused: bool
    ) -> Any:
        optimizer: Any = self.masters.optimizer
        if fused:
            optimizer.handover = handover._replace(copies={m: p for p, m in swapped.items()})
            try:
                return step()
            finally:
                optimizer.handover = None

        if swapped and self.masters.lasting:
            refresh(swapped)
        if handover.found_inf:  # here the host waits for the device
            mark_stepped(optimizer)
            return None
        if handover.grad_scale is not None:
            by_device: dict[torch.device, list[Tensor]] = {}
            for grad in map(local_shard, handover.gradients.values()):
                by_device.setdefault(grad.device, []).append(grad)
            for device, grads in by_device.items():
                torch._foreach_div_(grads, moved(handover.grad_scale, device))
        result = step()
        self.round_masters(swapped)
        return result

    @torch.no_grad()
    def round_masters(self, swapped: ByParam) -> None:
        if swapped:
            torch._foreach_copy_(list(swapped), list(swapped.values()))

    def end_step(self) -> None:
        self.masters.free_gradients()
        self.unscaled = self.measured = None

    def _norms(
        self, grads: ByParam, device: torch.device, scale: Tensor | None = None, into: Any = None
    ) -> tuple[Tensor, Evidence]:
        """Norms that together are that of ``grads / scale``. Stores the quotients ``into`` these.

        Under torch.distributed each of the ranks must call this, with gradients or without.
        """
        ranks = self.ranks
        by_shards: dict[int, ByParam] = {1: grads}
        if ranks != "alone" and any(map(is_distributed, grads)):
            by_shards = {}
            for param, grad in grads.items():
                by_shards.setdefault(_shard_count(param), {})[param] = grad

        evidence, norms = [], {}
        for shards, alike in by_shards.items() if grads else ():
            targets = [into[param] for param in alike] if into else None
            each = scaled_norms(list(alike.values()), targets, scale, inverts=True)
            evidence.append((list(alike), each))
            norms[shards] = moved(each.values, device)
        whole = norms.pop(1) if 1 in norms else fp32_scalar(0, device)
        if ranks != "alone" and has_process_group() and dist.get_world_size(ranks) > 1:
            sharded = {shards: joint_norm(part) for shards, part in norms.items()}
            whole = _norm_over_ranks(joint_norm(whole), sharded, ranks).float()
        return whole, evidence


def _decide(
    norms: Tensor,
    evidence: Evidence,
    max_norm: float | None = None,
    scale: Tensor | None = None,
    earlier_norm: Tensor | None = None,
) -> GradientCheck:
    """``scale`` is the one still in the gradients. An ``earlier_norm`` counts if not finite."""
    backend = BACKENDS.choose([norms], functools.partial(_probe_decide, norms.device), "decide")
    norm, skipped, *rest = BACKENDS.run(backend, "decide", norms, earlier_norm, scale, max_norm)
    return GradientCheck(norm, skipped, evidence, *rest)


def _probe_decide(device: torch.device, backend: Any) -> list[Tensor]:
    norms = probe_values(70, seed=0, device=device, dtype=torch.float32).abs()
    norm, skipped, found_inf, divisor = backend.decide(norms, None, fp32_scalar(8, device), 0.5)
    _, *flags, _ = backend.decide(norms, fp32_scalar(math.inf, device), None, None)
    return [norm, divisor, *(flag.float() for flag in (skipped, found_inf, *flags))]


def _shard_count(param: Tensor) -> int:
    if not is_distributed(param):
        return 1
    mesh, placements = param.device_mesh, param.placements  # type: ignore[attr-defined]
    return math.prod(mesh.size(dim) for dim, how in enumerate(placements) if not how.is_replicate())


def _norm_over_ranks(
    whole: Tensor, sharded: dict[int, Tensor], group: "ProcessGroup | None"
) -> Tensor:
    """Add the shards of all ranks to the norm of this rank's whole tensors, in one all-reduce."""
    ranks = dist.get_world_size(group)
    # Every rank has the whole tensors, so they count as 0, or as NaN to make all ranks skip.
    squares = whole.float().mul(0).to(whole.dtype)
    for shards, norm in sharded.items():
        squares += norm.square() * (shards / ranks)  # count a replicated shard once
    if dist.get_backend(group) == "nccl" and not squares.is_cuda:
        squares = squares.cuda()
    dist.all_reduce(squares, group=group)
    return (whole.square() + moved(squares, whole.device)).sqrt()
