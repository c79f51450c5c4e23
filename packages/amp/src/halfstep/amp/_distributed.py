"""What DistributedDataParallel and FSDP2 ask of a model whose parameters are cast."""

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.core.tensors import HALF_DTYPES, is_distributed

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FSDP_ORDER = (
    "for FSDP2, call fully_shard first, with a MixedPrecisionPolicy, then build the optimizer, "
    'then MixedPrecision(model, optimizer, "O1")'
)


def check_order(model: nn.Module, halves: bool) -> None:
    """Refuse a model that was wrapped or sharded too early. ``halves`` is for O2 and O3."""
    if halves and any(map(is_distributed, model.parameters())):
        raise ValueError(f"O2 and O3 cannot cast sharded parameters; {_FSDP_ORDER}")
    # A cast detaches DDP's gradient hooks, and the ranks then drift apart in silence.
    cast = [param for param in model.parameters() if halves or param.dtype in HALF_DTYPES]
    wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    if wrapped or _ddp_groups(cast):
        raise ValueError(
            "the model is already wrapped in DistributedDataParallel; "
            "create MixedPrecision(model, optimizer) first, then DistributedDataParallel(model)"
        )


def check_not_replaced(model: nn.Module, optimized: list[Tensor]) -> None:
    """fully_shard swaps in new parameters, and an optimizer made earlier does not train them."""
    sharded = any(param.requires_grad and is_distributed(param) for param in model.parameters())
    if sharded and not any(map(is_distributed, optimized)):
        raise ValueError(f"the optimizer was built before the model was sharded; {_FSDP_ORDER}")


@torch.no_grad()
def broadcast_masters(
    params: list[Tensor], masters_of: Callable[[Iterable[Tensor]], dict[Tensor, Tensor]]
) -> None:
    """DDP gives all ranks the first one's weights, but knows nothing of the digits in masters."""
    halves = [param for param in params if param.requires_grad and param.dtype in HALF_DTYPES]
    groups = _ddp_groups(halves)
    for param, master in masters_of(groups).items():
        values, group = master.contiguous(), groups[param]
        dist.broadcast(values, dist.get_global_rank(group, 0), group)
        master.copy_(values)


def _ddp_groups(params: Sequence[Tensor]) -> dict[Tensor, "ProcessGroup"]:
    """The process group of each of these that DDP keeps in step, in their order."""
    if not (params and dist.is_available() and dist.is_initialized()):
        return {}
    # DDP leaves no mark on what it wraps, so look for the wrapper itself.
    groups = {
        param: candidate.process_group
        for candidate in gc.get_objects()
        if issubclass(type(candidate), DistributedDataParallel) and hasattr(candidate, "reducer")
        for param in candidate._module_parameters
    }
    return {param: groups[param] for param in params if param in groups}
