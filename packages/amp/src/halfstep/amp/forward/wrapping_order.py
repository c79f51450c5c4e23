"""Refuses a cast after DistributedDataParallel or FSDP2, which it would cut off from the model."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.core.tensors import HALF_DTYPES, is_distributed
from halfstep.core.torch_private import gradient_buckets, run_while_tracing, running_ddp

FSDP_ORDER = (
    "for FSDP2, call fully_shard first, with a MixedPrecisionPolicy, then build the optimizer, "
    'then MixedPrecision(model, optimizer, "O1")'
)


_DDP_ORDER = (
    "the model is already wrapped in DistributedDataParallel; "
    "create MixedPrecision(model, optimizer) first, then DistributedDataParallel(model)"
)

# DDP leaves no mark on the module that it wraps, so each is noted when it is built or first runs.
_wrappers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def note_wrapper(ddp: nn.Module) -> None:
    _wrappers.add(ddp)


def note_running_wrapper() -> None:
    """Call in forward, for a DDP that was copied, or built before any model was cast."""
    if _is_running_wrapper_stale():
        raise ValueError(_DDP_ORDER)


@run_while_tracing
def _is_running_wrapper_stale() -> bool:
    if (ddp := running_ddp()) is None or ddp in _wrappers:
        return False
    for bucket in gradient_buckets(ddp):
        if any(param.dtype != bucket.buffer().dtype for param in bucket.parameters()):
            return True
    _wrappers.add(ddp)
    return False


def retire_wrappers(params: Sequence[Tensor]) -> None:
    """These are about to be widened, which detaches the hooks of any DDP that holds them."""
    widened = set(params)  # one that is frozen now may have had a hook from before
    for ddp in [ddp for ddp in _wrappers if not widened.isdisjoint(ddp.parameters())]:
        _wrappers.discard(ddp)
        ddp.register_forward_pre_hook(_refuse_training)


def _refuse_training(ddp: nn.Module, args: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "this DistributedDataParallel was built before mp.release(), and no longer averages "
            "the gradients; build a new one around ddp.module"
        )


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def check_order(model: nn.Module, halves: bool) -> None:
    """Refuse a model that was wrapped or sharded too early. ``halves`` is for O2 and O3."""
    if halves and any(map(is_distributed, model.parameters())):
        raise ValueError(f"O2 and O3 cannot cast sharded parameters; {FSDP_ORDER}")
    # A cast detaches DDP's gradient hooks, and the ranks then drift apart in silence.
    cast = [param for param in model.parameters() if halves or param.dtype in HALF_DTYPES]
    wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    if wrapped or ddp_groups(cast):
        raise ValueError(_DDP_ORDER)


def ddp_groups(params: Sequence[Tensor]) -> dict[Tensor, Any]:
    """The process group of each of these that DDP keeps in step, in their order."""
    if not (params and has_process_group()):
        return {}
    groups: dict[Tensor, Any] = {
        param: ddp.process_group
        for ddp in _wrappers
        if hasattr(ddp, "reducer") and hasattr(ddp, "module")  # it was built, and is still whole
        for name, param in ddp.module.named_parameters()
        if name not in ddp.parameters_to_ignore
    }
    return {param: groups[param] for param in params if param in groups}
