"""Lets ranks with uneven inputs train under ``DistributedDataParallel.join()``.

A rank that has run out of inputs only answers DDP's own messages. So inside the block each of the
others decides on a skip by itself, from gradients that DDP has made equal. At the end DDP sends the
weights of the last rank to finish to all ranks, and the rest of that rank's state goes with them.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.amp.weights.cast_model import casts_in
from halfstep.core.subclass import add_override

if TYPE_CHECKING:
    from halfstep.amp.mixed_precision import MixedPrecision


def note_ddp(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """A hook for the moment in which a DistributedDataParallel is given its model."""
    if isinstance(parent, DistributedDataParallel) and model is not None:
        for cast in casts_in(model):
            add_override(parent, _join_with_the_optimizer)
            for mp in cast.wrappers():
                mp._has_started = False  # it sends the first rank's weights, so masters must follow


def _join_with_the_optimizer(base: Any) -> dict[str, Any]:
    """Pickled wrappers refer to this function by name."""

    def join_hook(self: DistributedDataParallel, **kwargs: Any) -> Any:
        hook = base.join_hook(self, **kwargs)
        wrappers = [mp for cast in casts_in(self.module) for mp in cast.wrappers()]
        for mp in wrappers:
            mp._start_join(self)
        send_weights = hook.post_hook

        def post_hook(is_last_joiner: bool) -> None:
            send_weights(is_last_joiner)
            _follow_last_joiner(self, wrappers, is_last_joiner)

        hook.post_hook = post_hook
        return hook

    return {"join_hook": join_hook}


def _follow_last_joiner(ddp: Any, wrappers: list["MixedPrecision"], is_last_joiner: bool) -> None:
    group = ddp.process_group
    are_last = torch.zeros(dist.get_world_size(group), device=ddp.device)
    are_last[dist.get_rank(group)] = is_last_joiner
    dist.all_reduce(are_last, group=group)
    source = dist.get_global_rank(group, int(are_last.nonzero().max()))  # DDP chooses this one too
    for mp in wrappers:
        mp._joining = None
        if are_last.all():
            continue
        # ZeroRedundancyOptimizer gives each rank a state of its own, and joins by itself.
        owner = mp._scaler if hasattr(mp._masters.optimizer, "consolidate_state_dict") else mp
        sent: list[Any] = [_on_host(owner.state_dict()) if dist.get_rank() == source else None]
        dist.broadcast_object_list(sent, source, group)
        if not is_last_joiner:
            owner.load_state_dict(sent[0])


def _on_host(state: Any) -> Any:
    """Unpickling would put a tensor on the sender's GPU."""
    if isinstance(state, dict):
        return {key: _on_host(value) for key, value in state.items()}
    return state.cpu() if isinstance(state, Tensor) else state
