"""Keeps the masters, the optimizer and the loss scale equal on all ranks of a DDP.

Under ``join()``, a rank with no more inputs answers only DDP's own messages. So each of the others
decides on a skip by itself, from gradients that DDP has made equal. At the end DDP sends the
weights of the last rank to finish to all ranks, and the rest of that rank's state goes with them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.amp.forward.wrapping_order import FSDP_ORDER, ddp_groups, note_wrapper
from halfstep.amp.weights.cast_model import casts_in
from halfstep.core.subclass import add_override
from halfstep.core.tensors import HALF_DTYPES, is_distributed


def check_not_sharded_later(model: nn.Module, optimized: list[Tensor]) -> None:
    """fully_shard swaps in new parameters, and an optimizer made earlier does not train them."""
    sharded = any(param.requires_grad and is_distributed(param) for param in model.parameters())
    if sharded and not any(map(is_distributed, optimized)):
        raise ValueError(f"the optimizer was built before the model was sharded; {FSDP_ORDER}")


@torch.no_grad()
def broadcast_masters(
    params: list[Tensor], stored_values: Callable[[Iterable[Tensor]], dict[Tensor, Tensor]]
) -> None:
    """DDP sends the first rank's weights to the others. This does the same for the masters."""
    halves = [param for param in params if param.requires_grad and param.dtype in HALF_DTYPES]
    groups = ddp_groups(halves)
    for param, master in stored_values(groups).items():
        values, group = master.contiguous(), groups[param]
        dist.broadcast(values, dist.get_global_rank(group, 0), group)
        master.copy_(values)


def note_ddp(ddp: nn.Module, model: nn.Module) -> None:
    """A DistributedDataParallel is being given its model."""
    note_wrapper(ddp)
    for stepper in _steppers_of(model):
        stepper.has_started = False  # DDP sends the first rank's weights, so masters must follow
    if casts_in(model):
        add_override(ddp, _join_with_the_optimizer)


def _steppers_of(model: nn.Module) -> list[Any]:
    return [stepper for cast in casts_in(model) for stepper in cast.steppers()]


def _join_with_the_optimizer(base: Any) -> dict[str, Any]:
    """Pickled wrappers refer to this function by name."""

    def join_hook(self: DistributedDataParallel, **kwargs: Any) -> Any:
        hook = base.join_hook(self, **kwargs)
        steppers = _steppers_of(self.module)
        for stepper in steppers:  # every rank gets here, even one that will take no step
            with stepper.working(hands_over=True):
                stepper.start()
            stepper.joining = self
        send_weights = hook.post_hook

        def post_hook(is_last_joiner: bool) -> None:
            send_weights(is_last_joiner)
            _follow_last_joiner(self, steppers, is_last_joiner)

        hook.post_hook = post_hook
        return hook

    return {"join_hook": join_hook}


def _follow_last_joiner(ddp: Any, steppers: list[Any], is_last_joiner: bool) -> None:
    group = ddp.process_group
    are_last = torch.zeros(dist.get_world_size(group), device=ddp.device)
    are_last[dist.get_rank(group)] = is_last_joiner
    dist.all_reduce(are_last, group=group)
    source = dist.get_global_rank(group, int(are_last.nonzero().max()))  # DDP chooses this one too
    for stepper in steppers:
        stepper.joining = None
        if are_last.all():
            continue
        # ZeroRedundancyOptimizer gives each rank a state of its own, and joins by itself.
        is_sharded = hasattr(stepper.masters.optimizer, "consolidate_state_dict")
        owner = stepper.scale.state if is_sharded else stepper
        sent: list[Any] = [_on_host(owner.state_dict()) if dist.get_rank() == source else None]
        dist.broadcast_object_list(sent, source, group)
        if not is_last_joiner:
            owner.load_state_dict(sent[0])


def _on_host(state: Any) -> Any:
    """Unpickling would put a tensor on the sender's GPU."""
    if isinstance(state, dict):
        return {key: _on_host(value) for key, value in state.items()}
    return state.cpu() if isinstance(state, Tensor) else state
