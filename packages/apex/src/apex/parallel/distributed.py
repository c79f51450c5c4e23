"""torch's DistributedDataParallel under Apex's signature, and helpers that reduce by hand."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from apex.parallel.sync_batchnorm import SyncBatchNorm
from apex_C import flatten, unflatten
from halfstep.core.tensors import sum_dtype

_TorchDDP = nn.parallel.DistributedDataParallel


@dataclasses.dataclass
class _Reduction:
    in_fp32: bool
    before: float  # gradients are divided by this before the sum,
    after: float  # and by this after it
    is_enabled: bool = True  # read in backward, as scripts also switch it after forward


class DistributedDataParallel(_TorchDDP):
    """Averages gradients over all ranks. As in Apex, parameters may go unused.

    Args:
        message_size: elements in each all-reduce.
        delay_allreduce: send all gradients at once, at the end of backward.
        allreduce_always_fp32: add up 16-bit gradients in fp32.
        gradient_average: if False, leave the sum.
        gradient_predivide_factor: the part of the division by the world size that precedes the sum.
    """

    _reduction: _Reduction | None = None  # None leaves it to torch

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        *,
        allreduce_always_fp32: bool = False,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        **unsupported: Any,
    ) -> None:
        if unsupported:
            raise TypeError(f"DistributedDataParallel does not have {', '.join(unsupported)}")
        for name, value in (
            ("message_size", message_size),
            ("gradient_predivide_factor", gradient_predivide_factor),
        ):
            if not value > 0:
                raise ValueError(f"{name} must be above 0, got {value}")
        params = list(module.parameters())
        if delay_allreduce:
            message_size = sum(param.numel() for param in params) + 1
        itemsize = max((param.itemsize for param in params), default=4)
        # Each rank keeps its own buffers. torch has renamed the argument that says so.
        has_new_name = "forward_sync_buffers" in inspect.signature(_TorchDDP.__init__).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if has_new_name else "broadcast_buffers": False,
            "bucket_cap_mb": message_size * itemsize / 2**20,
        }
        super().__init__(module, find_unused_parameters=True, **options)

        after = dist.get_world_size() / gradient_predivide_factor if gradient_average else 1
        if allreduce_always_fp32 or gradient_predivide_factor != 1 or not gradient_average:
            self._reduce_by(_Reduction(allreduce_always_fp32, gradient_predivide_factor, after))

    def disable_allreduce(self) -> None:
        """Leave the gradients of backward passes on their ranks, until ``enable_allreduce``."""
        if self._reduction is None:
            self._reduce_by(_Reduction(False, dist.get_world_size(), 1))
        cast(_Reduction, self._reduction).is_enabled = False

    def enable_allreduce(self) -> None:
        if self._reduction is not None:
            self._reduction.is_enabled = True

    def _reduce_by(self, reduction: _Reduction) -> None:
        self._reduction = reduction
        self.register_comm_hook(reduction, _all_reduce)

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """torch refuses its SyncBatchNorm on a CPU, where Apex's subclass of it works."""
        for layer in module.modules():
            if isinstance(layer, nn.SyncBatchNorm) and not isinstance(layer, SyncBatchNorm):
                super()._passing_sync_batchnorm_handle(layer)  # type: ignore[no-untyped-call]


def _all_reduce(reduction: _Reduction, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    grads = bucket.buffer()
    if not reduction.is_enabled:
        unchanged: Future[Tensor] = Future(devices=[grads.device] if grads.is_cuda else None)
        unchanged.set_result(grads)
        return unchanged
    total = grads.to(sum_dtype(grads) if reduction.in_fp32 else grads.dtype).div_(reduction.before)
    summed: torch.futures.Future[Any] = dist.all_reduce(total, async_op=True).get_future()
    return summed.then(lambda _: grads.copy_(total.div_(reduction.after)))


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run a collective in place, once for each dtype. ``all_reduce`` leaves the ranks' mean."""
    buckets: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        buckets.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for bucket in buckets.values():
        flat = flatten(bucket)
        call(flat, *extra_args or ())
        if call is dist.all_reduce:
            flat /= dist.get_world_size()
        for tensor, values in zip(bucket, unflatten(flat, bucket), strict=True):
            tensor.copy_(values)


class Reducer:
    """``reduce()`` averages a module's gradients, or a list of tensors, over all ranks.

    A module starts from the first rank's weights.
    """

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Tensor]) -> None:
        given = module_or_grads_list
        self.module = given if isinstance(given, nn.Module) else None
        self.grads = [] if isinstance(given, nn.Module) else list(given)
        if self.module is not None:
            flat_dist_call(self.module.parameters(), dist.broadcast, (0,))

    def reduce(self) -> None:
        params = () if self.module is None else self.module.parameters()
        grads = [param.grad for param in params if param.grad is not None]
        flat_dist_call([*self.grads, *grads], dist.all_reduce)
