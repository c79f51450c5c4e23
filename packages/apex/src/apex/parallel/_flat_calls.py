"""Collectives on many tensors at once, for programs that reduce gradients themselves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex_C import flatten, unflatten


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
