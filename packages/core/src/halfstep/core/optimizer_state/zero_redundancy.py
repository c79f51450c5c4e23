"""Saves and loads an optimizer that may be a ZeroRedundancyOptimizer, which keeps one shard."""

import sys
import weakref
from typing import Any

from torch.optim import Optimizer

__all__ = ["consolidated_state", "load_shard", "stepping_optimizer", "watch_consolidation"]

# By a shard's optimizer: whether it has changed since its state was last gathered.
_is_stale: "weakref.WeakKeyDictionary[Optimizer, bool]" = weakref.WeakKeyDictionary()


def stepping_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer of this rank's shard, or else the optimizer itself."""
    module = sys.modules.get("torch.distributed.optim")  # which is slow to import
    is_sharded = isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))
    return getattr(optimizer, "optim", optimizer) if is_sharded else optimizer


def watch_consolidation(optimizer: Optimizer) -> None:
    """Track whether the consolidated state is stale. torch would save it without checking."""
    inner = stepping_optimizer(optimizer)
    if inner is not optimizer and inner not in _is_stale:
        _is_stale[inner] = False
        inner.register_step_post_hook(lambda inner, *_: _is_stale.update({inner: True}))
        inner.register_state_dict_pre_hook(lambda inner: _is_stale.update({inner: False}))


def consolidated_state(optimizer: Optimizer) -> dict[str, Any]:
    """``optimizer.state_dict()``, unless that would be out of date."""
    watch_consolidation(optimizer)
    if (inner := stepping_optimizer(optimizer)) is not optimizer and _is_stale[inner]:
        raise RuntimeError(
            "ZeroRedundancyOptimizer's state has changed since it was last gathered; call "
            "optimizer.consolidate_state_dict() on all ranks, then state_dict() on rank 0"
        )
    return optimizer.state_dict()


def load_shard(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """``optimizer.load_state_dict(saved)``, with keys of any type.

    ZeroRedundancyOptimizer's own method bypasses that of the shard's optimizer. It would neither
    check nor convert the state, and keep that of parameters for which none was saved.
    """
    if (inner := stepping_optimizer(optimizer)) is optimizer:
        optimizer.load_state_dict(saved)
        return
    groups, lists = [], (optimizer.param_groups, inner.param_groups, saved["param_groups"])
    for whole, shard, theirs in zip(*lists, strict=True):
        keys = dict(zip(whole["params"], theirs["params"], strict=True))
        groups.append({**theirs, "params": [keys[param] for param in shard["params"]]})
    own = {key for group in groups for key in group["params"]}
    states = {key: state for key, state in saved["state"].items() if key in own}
    inner.load_state_dict({**saved, "state": states, "param_groups": groups})
    for whole, shard in zip(optimizer.param_groups, inner.param_groups, strict=True):
        params = whole["params"]
        whole.clear()  # each step copies these options to the shard
        whole.update(shard, params=params)
    watch_consolidation(optimizer)
    _is_stale[inner] = True
